"""BayesCap (Upadhyay et al., ECCV 2022)."""

import math
from collections.abc import Callable
from itertools import islice

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.errors import InputError, choose, require_same_shape
from uqmed.inferers.base import Batches, UncertaintyInferer
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.losses.bayescap import BayesCapLoss, CapOutput
from uqmed.networks.caps import LINEAR_MODES, PaperCap, SmallCap
from uqmed.networks.tracing import Layer, hooked

_CAPS: dict[str, Callable[..., nn.Module]] = {"small": SmallCap, "paper": PaperCap}

# An exactly zero background would drive σ to zero and β to its end without these bounds.
_LOG_STD_REACH = math.log(100)
_SHAPE_RANGE = (0.5, 4.0)


class BayesCapInferer(UncertaintyInferer):
    """A cap predicts a generalised Gaussian for the error of each voxel of the frozen network's output.

    Args:
        cap: ``"small"``, ``"paper"``, or a class that is built and called as those two are.
        use_features: Whether the cap also reads the frozen network's last feature maps.
    """

    name = "bayescap"
    returns = ContinuousPrediction
    learning_rate = 5e-3

    def __init__(
        self,
        *,
        cap: str | Callable[..., nn.Module] = "small",
        use_features: bool = True,
        window: Inferer | None = None,
    ) -> None:
        super().__init__(window, cap=cap, use_features=use_features)
        self._make_cap = choose("cap", cap, _CAPS) if isinstance(cap, str) else cap

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        output = network(example)
        if output.ndim not in (3, 4, 5) or output.ndim != example.ndim:
            raise InputError(
                f"BayesCap needs a network from images to images, but this one turns {tuple(example.shape)} "
                f"into {tuple(output.shape)}."
            )
        convolutions = [layer for layer in layers if not isinstance(network.get_submodule(layer.name), nn.Linear)]
        rich = [layer for layer in convolutions if layer.input_shape[1] > output.shape[1] and not layer.reads_input]
        source = rich[-1] if rich and self.options["use_features"] else None
        self._source = source.name if source else None
        channels = (example.shape[1], output.shape[1], source.input_shape[1] if source else 0)
        self.cap = self._make_cap(example.ndim - 2, *channels)
        self.standardise = nn.ModuleList(_Standardise(count) for count in channels if count)
        self.error_std: Tensor
        self.data_range: Tensor
        self.register_buffer("error_std", torch.ones(output.shape[1], *[1] * (output.ndim - 2)))
        self.register_buffer("data_range", torch.ones(()))

    @torch.no_grad()
    def _frozen_maps(self, inputs: Tensor, network: nn.Module) -> list[Tensor]:
        """The input, the output and the last features, all on the output's grid."""
        seen: list[Tensor] = []
        hooks = {self._source: lambda module, hidden, output: seen.append(hidden[0])} if self._source else {}
        with hooked(network, hooks):
            output = network(inputs)
        size = output.shape[2:]
        return [
            maps if maps.shape[2:] == size else F.interpolate(maps, size, mode=LINEAR_MODES[len(size)])
            for maps in (inputs, output, *seen[-1:])
        ]

    @torch.no_grad()
    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        """Learn the data's units, so that one cap and one learning rate serve any intensities."""
        errors, ranges, moments = [], [], []
        for image, label in islice(batches, 8):
            maps = self._frozen_maps(image, network)
            require_same_shape(maps[1].shape, label.shape)
            moments.append([torch.var_mean(values.transpose(0, 1).flatten(1).float(), dim=1) for values in maps])
            errors.append((maps[1] - label).transpose(0, 1).flatten(1).square().mean(1))
            ranges.append(label.max() - label.min())
        for standardise, seen in zip(self.standardise, zip(*moments, strict=True), strict=True):
            standardise.fit(*(torch.stack(part) for part in zip(*seen, strict=True)))  # type: ignore[operator]
        self.data_range.copy_(torch.stack(ranges).max().clamp_min(1e-12))
        error_std = torch.stack(errors).mean(0).sqrt().clamp_min(1e-6 * self.data_range)
        self.error_std.copy_(error_std.view_as(self.error_std))

    def training_output(self, inputs: Tensor, network: nn.Module) -> CapOutput:
        maps = self._frozen_maps(inputs, network)
        heads = self.cap(*(standardise(values) for standardise, values in zip(self.standardise, maps, strict=True)))
        mean, deviation, shape = heads.float().chunk(3, dim=1)
        low, high = _SHAPE_RANGE
        return CapOutput(
            frozen=maps[1],
            mean=self.standardise[1].undo(mean),  # type: ignore[operator]
            log_std=self.error_std.log() + _LOG_STD_REACH * torch.tanh(deviation / _LOG_STD_REACH),
            shape=low + (high - low) * torch.sigmoid(shape - 1),
            data_range=self.data_range,
        )

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        return BayesCapLoss(10, 0.1) if self.options["cap"] == "paper" else BayesCapLoss()

    def _predict(self, inputs: Tensor, network: nn.Module) -> ContinuousPrediction:
        def stacked(window: Tensor) -> Tensor:
            output = self.training_output(window, network)
            return torch.cat([output.frozen, output.log_std.exp(), output.shape], dim=1)

        result, features = self._plain_pass(inputs, network, stacked)
        mean, std, beta = result.chunk(3, dim=1)
        return ContinuousPrediction(mean=mean, std=std, beta=beta, features=features)


class _Standardise(nn.Module):
    """Fixed channel means and deviations."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def fit(self, variances: Tensor, means: Tensor) -> None:
        """From the (batch, channel) moments of some batches."""
        variance = variances.mean(0) + means.var(0, correction=0)
        self.mean.copy_(means.mean(0))
        self.variance.copy_(torch.where(variance > 0, variance, 1.0))

    def forward(self, maps: Tensor) -> Tensor:
        return F.batch_norm(maps.float(), self.mean, self.variance, eps=1e-30)

    def undo(self, maps: Tensor) -> Tensor:
        shape = (-1, *[1] * (maps.ndim - 2))
        return maps * self.variance.sqrt().view(shape) + self.mean.view(shape)
