"""A small network that restores images."""

import torch
from monai.networks.layers import Conv
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.networks.caps import LINEAR_MODES

# Detail and corrections are about a tenth of an image's range. Bringing them to unit size speeds training up.
_GAIN = 10.0
_COARSEST = 4


class RestorationNet(nn.Module):
    """A residual U-Net that adds a correction to an image of about 0..1 and of any size.

    Args:
        channels: Those of the image.
        width: Channels at half resolution. Full resolution has half as many, and a quarter has twice as many.
        masked: Whether a further, last input channel marks holes. Only they are then changed.
    """

    def __init__(self, spatial_dims: int, channels: int, width: int = 16, masked: bool = False) -> None:
        super().__init__()
        conv, up = Conv["conv", spatial_dims], Conv["convtrans", spatial_dims]
        narrow = max(width // 2, 2 * channels)
        self.masked = masked
        self.stem = conv(2 * channels + masked, narrow, 3, padding=1)
        self.halved = nn.Sequential(conv(narrow, width, 2, stride=2), ResidualBlock(spatial_dims, width))
        self.quartered = nn.Sequential(
            conv(width, 2 * width, 2, stride=2),
            ResidualBlock(spatial_dims, 2 * width),
            ResidualBlock(spatial_dims, 2 * width),
            up(2 * width, width, 2, stride=2),
        )
        self.joined = nn.Sequential(ResidualBlock(spatial_dims, width), up(width, narrow, 2, stride=2))
        self.head = conv(narrow, channels, 3, padding=1)

    def forward(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[2:]
        padded = F.pad(inputs, [more for side in size[::-1] for more in (0, -side % _COARSEST)], mode="replicate")
        image, mask = padded, []
        if self.masked:
            mask = [(padded[:, -1:] > 0.5).to(padded.dtype)]
            image = _filled(padded[:, :-1], 1 - mask[0])
        detail = image - _resized(_halved(image), image)
        fine = self.stem(torch.cat([2 * image - 1, _GAIN * detail, *mask], dim=1))
        coarse = self.halved(F.leaky_relu(fine, 0.1))
        correction = self.head(F.leaky_relu(fine + self.joined(coarse + self.quartered(coarse)), 0.1)) / _GAIN
        restored = image + (correction * mask[0] if self.masked else correction)
        return restored[:, :, *map(slice, size)]


class ResidualBlock(nn.Sequential):
    def __init__(self, spatial_dims: int, width: int) -> None:
        first, second = (Conv["conv", spatial_dims](width, width, 3, padding=1) for _ in range(2))
        super().__init__(first, nn.LeakyReLU(0.1), second)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def _filled(image: Tensor, known: Tensor, levels: int = 6) -> Tensor:
    """Holes take the mean of the nearest known voxels, so that the network has only detail to add."""
    if not levels:
        return torch.where(known > 0, image, 0.5)
    weight = _halved(known)
    coarse = _filled(_halved(image * known) / weight.clamp_min(1e-6), (weight > 0).to(known.dtype), levels - 1)
    return torch.where(known > 0, image, _resized(coarse, image))


def _halved(maps: Tensor) -> Tensor:
    even = F.pad(maps, [more for side in maps.shape[:1:-1] for more in (0, side % 2)], mode="replicate")
    return (F.avg_pool2d if maps.ndim == 4 else F.avg_pool3d)(even, 2)


def _resized(halved: Tensor, like: Tensor) -> Tensor:
    doubled = F.interpolate(halved, scale_factor=2.0, mode=LINEAR_MODES[like.ndim - 2])
    return doubled[:, :, *map(slice, like.shape[2:])]
