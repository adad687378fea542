"""What all methods share."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, ClassVar, NamedTuple

import torch
from monai.inferers import Inferer, SlidingWindowInferer
from monai.networks import eval_mode
from monai.utils import convert_to_tensor, fall_back_tuple
from torch import Tensor, nn

from uqmed.errors import InputError
from uqmed.inferers.features import FeaturePool, feature_layers
from uqmed.inferers.predictions import ContinuousPrediction, Prediction
from uqmed.inferers.slabs import Joined, Several, in_slabs, sliding_slabs
from uqmed.inferers.windows import run_on, several_maps, sliding_window, takes_whole
from uqmed.memory import HUGE, return_free_memory
from uqmed.networks.tracing import Layer, hooked, trace

Batches = Iterable[tuple[Tensor, Tensor]]

_LARGE = 2**20  # voxels


class Fitness(NamedTuple):
    """How well logits do on the validation set: the task's quality, and the NLL after temperature scaling."""

    quality: float
    nll: float


class FrozenMaps(tuple[Tensor, ...]):
    """What the frozen network gave for a batch. An engine moves it as it would the batch."""

    def to(self, *args: Any, **kwargs: Any) -> "FrozenMaps":
        return FrozenMaps(maps.to(*args, **kwargs) for maps in self)


# Takes a function from images to logits.
Judge = Callable[[Callable[[Tensor], Tensor]], Fitness]


class UncertaintyInferer(nn.Module, Inferer):
    """A method: ``inferer(images, network)`` gives a ``Prediction`` and leaves the network as it is.

    The inferer holds the weights that the method adds. It builds them in ``attach``, once it has seen the network.

    Args:
        window: The MONAI inferer that lays the network over an image, such as a ``SlidingWindowInferer``.
    """

    name: ClassVar[str]
    returns: ClassVar[type[Prediction]]
    learning_rate: ClassVar[float] = 1e-3
    is_one_pass: ClassVar[bool] = True
    runs_network: ClassVar[bool] = True  # else it takes stored outputs as they are, and is fitted on nothing
    trains_backbone = False  # of a copy, which then takes the loss that the network was trained with
    from_scratch = False  # that copy starts from new weights, so it takes the network's epochs and learning rate too

    def __init__(self, window: Inferer | None, **options: Any) -> None:
        super().__init__()
        self.window = window
        self.options = options  # stored with the weights, to build the same inferer again
        self.build_network: Callable[[], nn.Module] | None = None  # gives a copy its first weights, as in training
        self._takes_slabs = False
        self.scale = self.power = 1.0  # set by calibration

    @classmethod
    def applies_to(cls, network: nn.Module) -> bool:
        return True

    def attach(self, network: nn.Module, example: Tensor) -> None:
        """Build the added weights for a frozen network, given one input that it takes."""
        layers = trace(network, example)
        self._feature_layers = feature_layers(layers)
        self._build(network, example, layers)
        # Features of a network without layers are pooled from its whole output.
        self._takes_slabs = bool(self._feature_layers) and network(example).shape[2:] == example.shape[2:]
        self.to(example.device).eval()

    def forward(self, inputs: Tensor, network: nn.Module) -> Prediction:
        inputs = convert_to_tensor(inputs, track_meta=False)
        # A window inferer mixes the windows of a batch, and features are pooled by case.
        batches = [inputs] if takes_whole(self.window, inputs) else inputs.split(1)
        # Switching the mode visits every layer, which would add several per cent to a small network's time.
        with eval_mode(self) if self.training else torch.no_grad():
            prediction = self.returns.join([self._predict(batch, network) for batch in batches])
            return self._scaled(prediction.beside_its_maps())

    def slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[Prediction] | None:
        """The prediction in parts along the first axis of space, if the method can give this case so.

        The numbers of the last part, such as its features, are those of the whole case.
        """
        if self.training or not self._is_large(inputs):
            return None
        slabs = self._predict_slabs(convert_to_tensor(inputs, track_meta=False), network)
        return slabs and (self._scaled(slab.beside_its_maps()) for slab in slabs)

    def _predict_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[Prediction] | None:
        """It is read without gradients."""
        return None

    def _scaled(self, prediction: Any) -> Prediction:
        if isinstance(prediction, ContinuousPrediction) and prediction.std.numel() > HUGE:
            prediction.std.pow_(self.power).mul_(self.scale)  # a copy would set the peak of memory
            return prediction
        return prediction.scaled(self.scale, self.power)

    @torch.no_grad()
    def features(self, inputs: Tensor, network: nn.Module) -> Tensor:
        """One case's ``Prediction.features``, from one pass."""
        return self(inputs, network).features if self.is_one_pass else self._plain_pass(inputs, network)[1]

    def _windowed(self, inputs: Tensor, network: nn.Module, predictor: Callable[[Tensor], Tensor]) -> Tensor:
        predictor = run_on(self._device(inputs, network), predictor)
        return predictor(inputs) if self.window is None else self.window(inputs, predictor)

    def _device(self, inputs: Tensor, network: nn.Module) -> torch.device:
        return next(chain(network.parameters(), self.parameters()), inputs).device

    def _plain_pass(self, inputs: Tensor, network: nn.Module) -> tuple[Tensor, Tensor]:
        """The frozen network's output and its features."""
        (output,), features = self._plain_maps(inputs, network, lambda window: [network(window)])
        return output, features

    def _plain_maps(self, inputs: Tensor, network: nn.Module, predictor: Several) -> tuple[Sequence[Tensor], Tensor]:
        """The maps of a predictor that calls the frozen network once for each window, and the features."""
        if self._slides(inputs):
            wholes = defaultdict[int, Joined](lambda: Joined(inputs.shape[2]))
            for slab, features in self._plain_slabs(inputs, network, predictor):  # noqa: B007
                for index, part in enumerate(slab):
                    wholes[index].add(part)
            return [whole.map for whole in wholes.values() if whole.map is not None], features
        pool = FeaturePool(self._feature_layers)
        with hooked(network, pool.hooks):
            maps = several_maps(self.window, inputs, run_on(self._device(inputs, network), predictor))
        if not self._feature_layers:
            pool.add("input", [inputs])
            pool.add("result", maps)
        return maps, pool.features(len(inputs))

    def _plain_slabs(
        self, inputs: Tensor, network: nn.Module, predictor: Several
    ) -> Iterator[tuple[Sequence[Tensor], Tensor]]:
        """The same for one case in slabs, each with the features so far."""
        if (window := self._slides(inputs)) is None:
            maps, features = self._plain_maps(inputs, network, predictor)
            yield from zip(in_slabs(maps), repeat(features))
            return
        pool = FeaturePool(self._feature_layers)

        def pooled(part: Tensor) -> Sequence[Tensor]:
            with hooked(network, pool.hooks):
                return predictor(part)

        for slab in sliding_slabs(window, inputs, run_on(self._device(inputs, network), pooled)):
            yield slab, pool.features(1)
            if inputs.numel() > HUGE:
                return_free_memory()

    def share_held(self, inputs: Tensor) -> float:
        """The least share of the network's output that exists at once."""
        window, size = self._slides(inputs), inputs.shape[2:]
        return min(fall_back_tuple(window.roi_size, size)[0] / size[0], 1) if window else 1

    def _slides(self, inputs: Tensor) -> SlidingWindowInferer | None:
        """The windows that are stitched slab by slab, which spares whole maps of their weights and sums."""
        return sliding_window(self.window, inputs) if self._is_large(inputs) else None

    def _is_large(self, inputs: Tensor) -> bool:
        return self._takes_slabs and len(inputs) == 1 and inputs.ndim == 5 and inputs.shape[2:].numel() >= _LARGE

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        """Make the added weights, and refuse a network that the method cannot serve."""

    def _image_output(self, network: nn.Module, example: Tensor) -> Tensor:
        output = network(example)
        if output.ndim not in (3, 4, 5) or output.ndim != example.ndim:
            raise InputError(
                f"{self.name} needs a network from images to images, but this one turns {tuple(example.shape)} "
                f"into {tuple(output.shape)}."
            )
        return output

    def _require(self, layers: object) -> None:
        if not layers:
            raise InputError(f"The network has no linear layer or convolution that {self.name} could work on.")

    @abstractmethod
    def _predict(self, inputs: Tensor, network: nn.Module) -> Prediction: ...

    def training_output(self, inputs: Tensor, network: nn.Module) -> Any:
        """What the loss takes, for a method that has weights."""
        raise NotImplementedError

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
        """The method's loss, given the task's negative log-likelihood of a network's output."""
        return likelihood

    def frozen_maps(self, inputs: Tensor, network: nn.Module) -> FrozenMaps | None:
        """All that ``training_output`` needs of the network, which it then takes in place of ``inputs``."""
        return None

    def parameter_groups(self) -> list[dict[str, Any]]:
        """What an optimiser trains."""
        return [{"params": list(self.parameters())}]

    @property
    def has_weights(self) -> bool:
        return next(self.parameters(), None) is not None

    @property
    def added_parameters(self) -> int:
        """How many more the method predicts with than the plain network."""
        return sum(weight.numel() for weight in self.parameters())

    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        """Look at the training data before the first step."""

    def after_fit(self, network: nn.Module, judge: Judge) -> None:
        """Choose on the validation set what training leaves open."""

    def added_state(self) -> dict[str, Tensor]:
        """The tensors that must be stored beside the frozen network's."""
        return self.state_dict()

    def load_added_state(self, state: dict[str, Tensor]) -> None:
        expected = {name: tensor.shape for name, tensor in self.added_state().items()}
        if expected != {name: tensor.shape for name, tensor in state.items()}:
            raise InputError(
                f"The stored uncertainty weights do not fit the method {self.name!r} with these settings. "
                "Use the settings that they were fitted with, or run fit again."
            )
        self.load_state_dict(state, strict=False)
