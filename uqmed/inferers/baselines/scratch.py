"""Networks that predict their own error, trained from new weights (Kendall and Gal, NeurIPS 2017)."""

from collections.abc import Callable
from itertools import islice

import torch
from monai.inferers import Inferer
from monai.networks.layers import Conv
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.inferers.base import Batches, UncertaintyInferer
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.losses.bayescap import BayesCapLoss, CapOutput
from uqmed.losses.generalized_gaussian import bounded_log_std, bounded_shape
from uqmed.networks.caps import LINEAR_MODES
from uqmed.networks.copies import reinitialised, without_side_outputs
from uqmed.networks.tracing import Layer, hooked, last_features

_FIRST_STD = 0.05  # of the labels' range


class ScratchGeneralizedInferer(UncertaintyInferer):
    """A copy of the network gets a second head for σ and β. The prediction is that copy's, not the frozen network's.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="scratch_generalized", example=images)
    """

    name = "scratch_generalized"
    returns = ContinuousPrediction
    trains_backbone = from_scratch = True
    data_range: Tensor

    def __init__(self, *, window: Inferer | None = None) -> None:
        super().__init__(window)

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        channels = self._image_output(network, example).shape[1]
        source = last_features(network, layers, channels)
        self._require(source)
        assert source is not None
        self._source = source.name
        self.copy = reinitialised(network, self.build_network)
        self.head = Conv["conv", example.ndim - 2](source.input_shape[1], 2 * channels, 3, padding=1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("data_range", torch.ones(()))

    @property
    def added_parameters(self) -> int:
        return sum(weight.numel() for weight in self.head.parameters())

    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        ranges = [label.max() - label.min() for _, label in islice(batches, 8)]
        self.data_range.copy_(torch.stack(ranges).max().clamp_min(1e-12))

    def _shape(self, head: Tensor) -> Tensor:
        return bounded_shape(head)

    def training_output(self, inputs: Tensor, network: nn.Module) -> CapOutput:
        seen: list[Tensor] = []
        with hooked(self.copy, {self._source: lambda module, hidden, output: seen.append(hidden[0])}):
            mean = without_side_outputs(self.copy)(inputs)
        heads = self.head(seen[-1]).float()
        if heads.shape[2:] != mean.shape[2:]:
            heads = F.interpolate(heads, mean.shape[2:], mode=LINEAR_MODES[mean.ndim - 2])
        deviation, shape = heads.chunk(2, dim=1)
        log_std = bounded_log_std(deviation, _FIRST_STD * self.data_range)
        # With one mean the identity term is zero, which leaves the very likelihood that BayesCap is fitted with.
        return CapOutput(mean, mean, log_std, self._shape(shape), self.data_range)

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        return BayesCapLoss()

    def _predict(self, inputs: Tensor, network: nn.Module) -> ContinuousPrediction:
        def predictor(window: Tensor) -> list[Tensor]:
            output = self.training_output(window, network)
            return [output.mean, output.log_std.exp(), output.shape]

        (mean, std, beta), features = self._plain_maps(inputs, self.copy, predictor)
        return ContinuousPrediction(mean=mean, std=std, beta=beta, features=features)


class ScratchGaussianInferer(ScratchGeneralizedInferer):
    """The same with β fixed at 2.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="scratch_gaussian", example=images)
    """

    name = "scratch_gaussian"

    def _shape(self, head: Tensor) -> Tensor:
        return torch.full_like(head, 2.0)
