"""A small network that turns one MR contrast into another."""

from itertools import pairwise

import torch
from monai.networks.layers import Conv
from monai.networks.nets import SegResNet
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.networks.caps import LINEAR_MODES
from uqmed.networks.restoration import ResidualBlock

# What the bundle scales the head's median to. Either contrast then runs from 0 to about 1.
_INPUT_MEDIAN, _OUTPUT_MEDIAN = 0.5, 0.25
_SLOPE = 0.1


class TranslationNet(nn.Module):
    """A residual U-Net without normalisation, so that a voxel's result does not depend on how much background is near.

    Args:
        width: Channels at the finer levels. The two coarsest have twice and three times as many.
        levels: Each but the first halves the image, whose sides must allow that.

    Example:
        >>> t2 = TranslationNet(spatial_dims=2, in_channels=1)(t1)
    """

    def __init__(self, spatial_dims: int, in_channels: int, width: int = 16, levels: int = 3) -> None:
        super().__init__()
        conv, widths = Conv["conv", spatial_dims], [*[width] * (levels - 2), 2 * width, 3 * width]
        self.stem = conv(2 * in_channels, width, 3, padding=1)
        self.down = nn.ModuleList(
            nn.Sequential(conv(fine, coarse, 2, stride=2), ResidualBlock(spatial_dims, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(
            nn.Sequential(ResidualBlock(spatial_dims, coarse), conv(coarse, fine, 1))
            for coarse, fine in pairwise(widths[::-1])
        )
        self.mix = conv(width, width, 3, padding=1)
        self.head = conv(width, 1, 1)
        # Without normalisation, training is quickest where each layer keeps the variance and each block starts idle.
        for layer in self.modules():
            if isinstance(layer, conv):
                is_rectified = layer.kernel_size[0] == 3
                nn.init.kaiming_normal_(layer.weight, _SLOPE if is_rectified else 1)
                nn.init.zeros_(layer.bias)
        for last in (self.head, *(block[-1] for block in self.modules() if isinstance(block, ResidualBlock))):
            last.get_parameter("weight").data.mul_(0.01)

    def forward(self, image: Tensor) -> Tensor:
        # Tissues differ far less from one another than from air, so the network is given the two contrasts apart.
        relative = image / _INPUT_MEDIAN
        tissue = (6 * relative).clamp(0, 1)
        skips = [F.leaky_relu(self.stem(torch.cat([3 * (relative - 1) * tissue, 1 - tissue], dim=1)), _SLOPE)]
        for level in self.down:
            skips.append(level(skips[-1]))
        hidden = skips.pop()
        for level in self.up:
            hidden = skips.pop() + F.interpolate(level(hidden), scale_factor=2.0, mode=LINEAR_MODES[image.ndim - 2])
        return _OUTPUT_MEDIAN * self.head(F.leaky_relu(self.mix(hidden), _SLOPE))


def translation_network(spatial_dims: int, in_channels: int, width: int, levels: int | None) -> nn.Module:
    """The MRI bundle's network. A stored model that states no ``levels`` is MONAI's ``SegResNet``."""
    if levels is None:
        return SegResNet(spatial_dims, width, in_channels, 1, norm="batch", blocks_down=(1, 2, 2), blocks_up=(1, 1))
    return TranslationNet(spatial_dims, in_channels, width, levels)
