"""Caps: networks that read a frozen network's output and describe its error.

A cap is built from ``(spatial_dims, in_channels, out_channels, feature_channels)`` and called with the standardised
input, output and last features of the frozen network, all on the output's grid. It returns ``3 * out_channels``
channels: its own copy of the standardised output, then unbounded values for the deviation and the shape.
"""

import torch
from monai.networks.blocks import Convolution
from monai.networks.layers import Conv, Norm
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.networks.convolutions import quick_convolutions

LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class SmallCap(nn.Module):
    """The default cap: dilated convolutions at half resolution give context to a narrow full-resolution path.

    Args:
        width: Channels at half resolution; the full-resolution path has half as many.
        details: Whether it is also called with the ``fine_details`` of the output.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        feature_channels: int = 0,
        *,
        width: int = 16,
        details: bool = False,
    ) -> None:
        super().__init__()
        conv, narrow = Conv["conv", spatial_dims], width // 2
        self.images = conv(in_channels + out_channels, narrow, 3, padding=1)
        self.features = conv(feature_channels, narrow, 1) if feature_channels else None
        self.down = conv(narrow, width, 3, stride=2, padding=1)
        self.context = nn.ModuleList(conv(width, width, 3, padding=step, dilation=step) for step in (1, 2, 4))
        self.up = conv(width, narrow, 1)
        self.mix = conv(narrow, narrow, 3, padding=1)
        self.head = conv(narrow, 3 * out_channels, 1)
        # The cap starts as the identity with a constant variance.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.details = conv(2 * out_channels + 2, narrow, 3, padding=1) if details else None
        self.mode = LINEAR_MODES[spatial_dims]

    def forward(
        self, image: Tensor, output: Tensor, features: Tensor | None = None, details: Tensor | None = None
    ) -> Tensor:
        with quick_convolutions(output):
            fine = self.images(_channels_last(torch.cat([image, output], dim=1)))
            if self.features is not None:
                fine = fine + self.features(features)
            if self.details is not None and details is not None:
                fine = fine + self.details(_channels_last(details))
            fine = F.silu(fine)
            coarse = F.silu(self.down(fine))
            for layer in self.context:
                coarse = coarse + F.silu(layer(coarse))
            fine = fine + F.interpolate(self.up(coarse), size=fine.shape[2:], mode=self.mode)
            residual, deviation, shape = self.head(F.silu(self.mix(fine))).contiguous().chunk(3, dim=1)
        # Damped, so that a large identity weight does not drown the other heads' gradients.
        return torch.cat([output + 0.01 * residual, deviation, shape], dim=1)


def fine_details(image: Tensor, output: Tensor, unit: Tensor) -> Tensor:
    """The output's high-pass part, its change from the input, and the log of the local energy of each.

    Errors are largest where these are, and a small cap learns such squares and logarithms only slowly.
    """
    channels = output.shape[1]
    source = image[:, :channels] if image.shape[1] >= channels else image.mean(1, keepdim=True)
    parts = [(output - base) / unit for base in (_smoothed(output), source)]
    energy = _smoothed(torch.cat([part.square().mean(1, keepdim=True) for part in parts], dim=1))
    squeezed = [part.sign() * part.abs().log1p() / 1.5 for part in parts]
    return torch.cat([*squeezed, (energy + 0.005).log() / 3 + 0.5], dim=1)


def _smoothed(maps: Tensor) -> Tensor:
    """The mean of three voxels along each axis. Pooling takes several times as long."""
    maps = F.pad(maps, [1] * 2 * (maps.ndim - 2), mode="replicate")
    for axis in range(2, maps.ndim):
        first, second, third = (maps.narrow(axis, start, maps.shape[axis] - 2) for start in range(3))
        maps = first + second + third
    return maps / 3 ** (maps.ndim - 2)


def _channels_last(maps: Tensor) -> Tensor:
    """The layout in which convolutions of few channels, and upsampling, are quickest."""
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)


class PaperCap(nn.Module):
    """The cap of Upadhyay et al.: 2,568,920 parameters for one channel in 2D. It sees the output only."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, feature_channels: int = 0) -> None:
        super().__init__()
        width = 64

        def wide(inputs: int, outputs: int, *, last: bool = False) -> nn.Module:
            return Convolution(spatial_dims, inputs, outputs, kernel_size=9, norm=None, conv_only=last)

        def normalised(act: str | None) -> nn.Module:
            return Convolution(spatial_dims, width, width, norm=Norm.BATCH, act=act, bias=False)

        def head() -> nn.Module:
            return nn.Sequential(wide(width, width), wide(width, width), wide(width, out_channels, last=True))

        self.stem = wide(out_channels, width)
        self.blocks = nn.ModuleList(nn.Sequential(normalised("prelu"), normalised(None)) for _ in range(16))
        self.join = normalised(None)
        self.heads = nn.ModuleList([wide(width, out_channels, last=True), head(), head()])

    def forward(self, image: Tensor, output: Tensor, features: Tensor | None = None) -> Tensor:
        hidden = stem = self.stem(output)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = stem + self.join(hidden)
        return torch.cat([head(hidden) for head in self.heads], dim=1)
