"""Variational visible layers (Abboud et al., MICCAI 2025)."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.categorical import is_exclusive
from uqmed.errors import InputError, choose
from uqmed.inferers.base import Fitness, Judge, UncertaintyInferer
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.samples import SampleAverage, agreements
from uqmed.losses.elbo import ELBOLoss, VariationalOutput
from uqmed.networks.convolutions import quick_convolutions
from uqmed.networks.copies import reinitialised
from uqmed.networks.outputs import OneOutput
from uqmed.networks.tracing import Layer, first_layers, last_layer, weight_layers
from uqmed.networks.variational import VariationalNetwork

logger = logging.getLogger(__name__)

_SIZES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125, 0.09, 0.06, 0.045, 0.03, 0.02, 0.01, 0.005, 0.001)
_TOLERATED_COST = 0.005
_SIGMA_LEARNING_RATE = 0.02


class VVLInferer(UncertaintyInferer):
    """Gaussian weights in the first layer, the last, or both. Probabilities are the mean over weight samples.

    Args:
        layers: ``"first"``, ``"last"``, ``"both"``, ``"all"``, or a list of names from ``network.named_modules()``.
        scheme: ``"frozen"`` or ``"trainable"`` backbone after training, or ``"joint"`` training from new weights.
        samples: Weight samples. The same ones serve every case and window.
        sigma: σ as a share of the layer's weights. By default it is chosen on the validation set, or learnt where
            training is joint.
        use_mean: Take the masks from the mean probabilities, as the paper does, not from the frozen network.
            Schemes that train the backbone always do.
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="vvl", example=images, layers="first", samples=8)
    """

    name = "vvl"
    returns = CategoricalPrediction
    is_one_pass = False
    _sparse = False

    def __init__(
        self,
        *,
        layers: str | Sequence[str] = "both",
        scheme: str = "frozen",
        samples: int = 5,
        sigma: float | None = None,
        use_mean: bool = False,
        activation: str | None = None,
        seed: int = 0,
        window: Inferer | None = None,
    ) -> None:
        options = {"layers": layers, "scheme": scheme, "samples": samples, "sigma": sigma, "use_mean": use_mean}
        super().__init__(window, **options, activation=activation, seed=seed)
        self.trains_backbone = choose("scheme", scheme, {"frozen": False, "trainable": True, "joint": True})
        self._layers, self.from_scratch = layers, scheme == "joint"
        self._use_mean = use_mean or self.trains_backbone
        if samples < 2:
            raise InputError(f"samples must be at least 2, got {samples}.")
        if sigma is not None and sigma <= 0:
            raise InputError(f"sigma must be positive, got {sigma}.")

    @classmethod
    def applies_to(cls, network: nn.Module) -> bool:
        return bool(weight_layers(network))

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        self._require(layers)
        self.exclusive = is_exclusive(self.options["activation"], network(example).shape[1])
        first, last = first_layers(layers), [last_layer(layers)]
        presets = {"first": first, "last": last, "both": first + last, "all": [layer.name for layer in layers]}
        names = presets.get(self._layers, [self._layers]) if isinstance(self._layers, str) else self._layers
        if isinstance(network, OneOutput):  # users name layers as their own network does
            names = [f"network.{name}" if name in weight_layers(network.network) else name for name in names]
        start = reinitialised(network, self.build_network) if self.from_scratch else network
        self.variational = VariationalNetwork(
            start, names, size=self.options["sigma"] or 0.05, train_backbone=self.trains_backbone, sparse=self._sparse
        )
        if idle := set(self.variational.layers) - {layer.name for layer in layers}:
            raise InputError(f"The layer {min(idle)!r} never runs when the network predicts. Name one that does.")
        self._noise = _centred_noise(self.variational, self.options["samples"], self.options["seed"])

    def _weight_samples(self, which: slice = slice(None)) -> Iterator[VariationalNetwork]:
        for noise in self._noise[which]:
            self.variational.draw(noise)
            yield self.variational
        self.variational.use_means()

    def _average(self, run: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> SampleAverage:
        average = SampleAverage(self.exclusive)
        for sample in self._weight_samples():
            average.add(run(partial(_quickly, sample)))
        return average

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        # The plain pass comes last, so that its logits are not in memory beside a sample's.
        average = self._average(lambda sample: self._windowed(inputs, network, sample))
        return average.prediction(*self._plain_pass(inputs, network), use_mean=self._use_mean)

    def _predict_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[CategoricalPrediction] | None:
        """All samples pass over each window together, unless their slabs would be more than the whole average."""
        return self._averaged_slabs(inputs, network) if (len(self._noise) + 1) * self.share_held(inputs) < 3 else None

    def _averaged_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[CategoricalPrediction]:
        def predictor(part: Tensor) -> Sequence[Tensor]:
            samples = (_quickly(sample, part) for sample in self._weight_samples())
            # A softmax needs only the differences from the background, which halves the maps of two classes.
            return network(part), *(logits[:, 1:] - logits[:, :1] if self.exclusive else logits for logits in samples)

        overlaps: Tensor | int = 0
        for (plain, *samples), features in self._plain_slabs(inputs, network, predictor):
            average = SampleAverage(self.exclusive)
            for sample in samples:
                average.add(F.pad(sample, (0, 0) * 3 + (int(self.exclusive), 0)))
            overlaps = overlaps + average.overlaps
            yield replace(average.prediction(plain, features, use_mean=self._use_mean), **agreements(overlaps))

    def _scaled(self, prediction: CategoricalPrediction) -> CategoricalPrediction:
        """In place, as these logits are never the network's own, and a copy would set the peak of memory."""
        prediction.logits.div_(self.scale)
        return prediction

    def _logits(self, images: Tensor, network: nn.Module) -> Tensor:
        """The predictive logits alone, which need no plain pass."""
        return self._average(lambda sample: sample(images)).logits

    def training_output(self, inputs: Tensor, network: nn.Module) -> VariationalOutput:
        # Validation scores the means, so that the best epoch is not the one with the luckiest sample.
        if self.training:
            self.variational.draw()
        else:
            self.variational.use_means()
        return VariationalOutput(self.variational(inputs), self.variational.kl(), self.variational.variational_share)

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        return ELBOLoss(likelihood)

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        sigmas = [trained.pop(name) for name in list(trained) if name.endswith("log_sigma")]
        # At the means' learning rate σ would stay where it started.
        return [{"params": list(trained.values())}, {"params": sigmas, "lr": _SIGMA_LEARNING_RATE, "weight_decay": 0}]

    @property
    def added_parameters(self) -> int:
        return self.variational.variational_weights

    @torch.no_grad()
    def after_fit(self, network: nn.Module, judge: Judge) -> None:
        """Take the largest σ that costs at most 0.005 of quality and does not worsen the temperature-scaled NLL."""
        self.eval().variational.use_means()
        if self.from_scratch and self.options["sigma"] is None:
            return  # the weights have grown up with their σ, which a whole training has had time to learn
        baseline = judge(self.variational if self.trains_backbone else network)
        if not self.trains_backbone and not _as_good(judge(self.variational), baseline):
            logger.info("Fitting the means did not help on the validation set, so the network's own are kept.")
            self._restore_means(network)
        if self.options["sigma"] is not None:
            self.variational.resize(self.options["sigma"])
            return

        def acceptable(size: float) -> bool:
            self.variational.resize(size)
            return _as_good(judge(lambda images: self._logits(images, network)), baseline)

        window, self.window = self.window, None  # validation batches already have the network's size
        try:
            size = _SIZES[min(bisect_left(_SIZES, True, key=acceptable), len(_SIZES) - 1)]
        finally:
            self.window = window
        self.variational.resize(size)
        logger.info("Chose σ on the validation set: %g of the layers' weights.", size)

    def _restore_means(self, network: nn.Module) -> None:
        for name in self.variational.layers:
            for kind, chain in self.variational.network.get_submodule(name).parametrizations.items():  # type: ignore[union-attr, operator]
                chain.original.copy_(getattr(network.get_submodule(name), kind))

    def added_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        if self.trains_backbone:
            return state
        return {name: tensor for name, tensor in state.items() if ".parametrizations." in name}


def _quickly(sample: nn.Module, window: Tensor) -> Tensor:
    with quick_convolutions(window):
        return sample(window)


def _as_good(candidate: Fitness, baseline: Fitness) -> bool:
    return candidate.quality >= baseline.quality - _TOLERATED_COST and candidate.nll <= baseline.nll


def _centred_noise(network: VariationalNetwork, samples: int, seed: int) -> list[tuple[Tensor, ...]]:
    """Standard normal noise whose mean over the samples is zero, so that few samples bring no common offset."""
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.randn(samples, *mean.shape, generator=generator) for mean, _ in network.gaussians()]
    return list(zip(*((draw - draw.mean(0)) * (samples / (samples - 1)) ** 0.5 for draw in draws), strict=True))
