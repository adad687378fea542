"""A cap for segmentation."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, starmap

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from uqmed import categorical
from uqmed.inferers.capped import CapInferer
from uqmed.inferers.features import FeaturePool
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.networks.caps import SmallCap
from uqmed.networks.outputs import StoredOutput
from uqmed.networks.tracing import Layer

# The cap starts from the network's logits, squeezed to within this, since a hard label map claims to be certain.
_START_REACH = 3.0
_GAIN_REACH = 2.0


class ErrorCapInferer(CapInferer):
    """A small network reads the image and the prediction, and learns where the prediction is wrong.

    Its probabilities give the entropy and the bounds, while the masks stay the network's. It needs no layer of the
    network and no probabilities, so it serves TorchScript files and stored label maps.

    Args:
        use_features: Whether the cap also reads the frozen network's last feature maps, where it can reach them.
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="error_cap", example=images)
    """

    name = "error_cap"
    returns = CategoricalPrediction

    def __init__(
        self, *, use_features: bool = True, activation: str | None = None, window: Inferer | None = None
    ) -> None:
        super().__init__(window, use_features=use_features, activation=activation)
        self._make_cap = SmallCap

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        super()._build(network, example, layers)
        self.exclusive = categorical.is_exclusive(self.options["activation"], self._out_channels)

    def _as_read(self, maps: Sequence[Tensor]) -> Sequence[Tensor]:
        logits = maps[1] - maps[1].mean(1, keepdim=True) if self.exclusive else maps[1]
        return [maps[0], _START_REACH * torch.tanh(logits / _START_REACH), *maps[2:]]

    def _logits(self, maps: Sequence[Tensor]) -> Tensor:
        _, offset, gain = self._heads(maps)
        return self._as_read(maps)[1] * (_GAIN_REACH * torch.tanh(gain / _GAIN_REACH)).exp() + offset

    def training_output(self, inputs: Tensor, network: nn.Module) -> Tensor:
        return self._logits(self.frozen_maps(inputs, network))

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        if isinstance(network, StoredOutput) and network.has_label_map(inputs):
            return self._of_label_map(inputs, network)
        return self._prediction(*self._plain_maps(inputs, network, partial(self._both_logits, network)))

    def _predict_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[CategoricalPrediction] | None:
        if isinstance(network, StoredOutput):
            return None
        return starmap(self._prediction, self._plain_slabs(inputs, network, partial(self._both_logits, network)))

    def _both_logits(self, network: nn.Module, window: Tensor) -> Sequence[Tensor]:
        maps = self.frozen_maps(window, network)
        return maps[1], self._logits(maps)

    def _prediction(self, maps: Sequence[Tensor], features: Tensor) -> CategoricalPrediction:
        return CategoricalPrediction(logits=maps[1], plain_logits=maps[0], exclusive=self.exclusive, features=features)

    def _of_label_map(self, inputs: Tensor, network: StoredOutput) -> CategoricalPrediction:
        """The map stands for its own logits, whose features are pooled one class at a time."""
        logits = self._windowed(inputs, network, lambda window: self.training_output(window, network))
        labels, pool = inputs[:, -1:].byte(), FeaturePool([])
        pool.add("input", chain([inputs[:, :-1]], categorical.hard_logits(labels, network.classes)))
        pool.add("result", chain(categorical.hard_logits(labels, network.classes), [logits]))
        features = pool.features(len(inputs))
        return CategoricalPrediction(logits=logits, plain_logits=labels, exclusive=True, features=features)
