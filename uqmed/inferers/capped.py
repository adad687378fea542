"""What the methods with a cap share."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.inferers.base import Batches, FrozenMaps, UncertaintyInferer
from uqmed.networks.caps import LINEAR_MODES
from uqmed.networks.outputs import StoredOutput
from uqmed.networks.tracing import Layer, hooked, last_features


class CapInferer(UncertaintyInferer):
    """A cap reads the frozen network's input, its output and, with ``use_features``, its last feature maps."""

    learning_rate = 5e-3
    _make_cap: Callable[..., nn.Module]

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        output = self._image_output(network, example)
        source = last_features(network, layers, output.shape[1]) if self.options["use_features"] else None
        self._source = source.name if source else None
        self._out_channels = output.shape[1]
        channels = (_as_channels(example, network).shape[1], output.shape[1], source.input_shape[1] if source else 0)
        self.cap = self._make_cap(example.ndim - 2, *channels)
        self.standardise = nn.ModuleList(Standardise(count) for count in channels if count)

    @torch.no_grad()
    def frozen_maps(self, inputs: Tensor | FrozenMaps, network: nn.Module) -> FrozenMaps:
        """The input, the output and the last features, all on the output's grid."""
        if isinstance(inputs, FrozenMaps):
            return inputs
        inputs = _as_channels(inputs, network)
        seen: list[Tensor] = []
        hooks = {self._source: lambda module, hidden, output: seen.append(hidden[0])} if self._source else {}
        # The cap is to learn the errors of the deployed output, which mixed precision would change.
        with hooked(network, hooks), torch.autocast(inputs.device.type, enabled=False):
            output = network(inputs)
        size = output.shape[2:]
        return FrozenMaps(
            maps if maps.shape[2:] == size else F.interpolate(maps, size, mode=LINEAR_MODES[len(size)])
            for maps in (inputs, output, *seen[-1:])
        )

    def _as_read(self, maps: Sequence[Tensor]) -> Sequence[Tensor]:
        """The maps as the cap is to see them."""
        return maps

    def _heads(self, maps: Sequence[Tensor], **more: Tensor) -> Sequence[Tensor]:
        read = zip(self.standardise, self._as_read(maps), strict=True)
        return self.cap(*(standardise(values) for standardise, values in read), **more).float().chunk(3, dim=1)

    @torch.no_grad()
    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        """Learn the data's units, so that one cap and one learning rate serve any intensities."""
        moments, outputs = [], []
        for image, label in islice(batches, 8):
            maps = self.frozen_maps(image, network)
            outputs.append((maps[1], label))
            moments.append(
                [torch.var_mean(part.transpose(0, 1).flatten(1).float(), dim=1) for part in self._as_read(maps)]
            )
        for standardise, seen in zip(self.standardise, zip(*moments, strict=True), strict=True):
            standardise.fit(*(torch.stack(part) for part in zip(*seen, strict=True)))  # type: ignore[operator]
        self._learn_errors(outputs)

    def _learn_errors(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Look at some batches of outputs and labels."""


def _as_channels(inputs: Tensor, network: nn.Module) -> Tensor:
    return network.with_logits(inputs) if isinstance(network, StoredOutput) else inputs


class Standardise(nn.Module):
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
