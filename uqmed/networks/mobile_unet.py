"""A U-Net for pictures whose encoder can start from ImageNet weights, and is still small enough to ship."""

from collections.abc import Sequence

from monai.networks.nets import UNet
from torch import Tensor, nn
from torch.nn import functional as F


class MobileUNet(nn.Module):
    """MobileNetV4-Conv-Small (Qin et al., ECCV 2024) without its last three blocks, and a light decoder.

    ``encoder`` holds its tensors in the order and the shapes of the published weights.

    Example:
        >>> logits = MobileUNet(in_channels=3, out_channels=2)(torch.zeros(2, 3, 144, 192))
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        levels = (
            [_convolution(in_channels, 32, 3, stride=2)],
            [_convolution(32, 32, 3, stride=2), _convolution(32, 32, 1)],
            [_convolution(32, 96, 3, stride=2), _convolution(96, 64, 1)],
            [
                _Bottleneck(64, 192, 96, (5, 5), stride=2),
                *(_Bottleneck(96, 192, 96, (0, 3)) for _ in range(4)),
                _Bottleneck(96, 384, 96, (3, 0)),
            ],
            [
                _Bottleneck(96, 576, 128, (3, 3), stride=2),
                _Bottleneck(128, 512, 128, (5, 5)),
                _Bottleneck(128, 512, 128, (0, 5)),
            ],
        )
        self.encoder = nn.ModuleList(nn.Sequential(*level) for level in levels)
        self.decoder = nn.ModuleList([_Merge(128, 96, 48), _Merge(48, 64, 32), _Merge(32, 32, 16)])
        self.head = nn.Conv2d(16, out_channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [images]
        for level in self.encoder:
            maps.append(level(maps[-1]))
        merged = maps.pop()
        for merge in self.decoder:
            merged = merge(merged, maps.pop())
        return F.interpolate(self.head(merged), images.shape[2:], mode="bilinear")


def picture_unet(in_channels: int, out_channels: int, filters: Sequence[int] | None) -> nn.Module:
    """MONAI's residual ``UNet`` with these filters, which is the better one from new weights, or a ``MobileUNet``."""
    if not filters:
        return MobileUNet(in_channels, out_channels)
    strides = [2] * (len(filters) - 1)
    return UNet(2, in_channels, out_channels, filters, strides, num_res_units=2, norm="batch", act="relu")


class _Bottleneck(nn.Sequential):
    """``kernels`` are those of the depthwise convolutions before and after the widening. One of 0 is left out."""

    def __init__(self, inputs: int, hidden: int, outputs: int, kernels: tuple[int, int], stride: int = 1) -> None:
        before, after = kernels
        super().__init__(
            *([_convolution(inputs, inputs, before, groups=inputs, linear=True)] if before else []),
            _convolution(inputs, hidden, 1),
            *([_convolution(hidden, hidden, after, stride=stride, groups=hidden)] if after else []),
            _convolution(hidden, outputs, 1, linear=True),
        )
        self.is_residual = stride == 1

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps) + maps if self.is_residual else super().forward(maps)


class _Merge(nn.Module):
    def __init__(self, coarse: int, fine: int, outputs: int) -> None:
        super().__init__()
        self.coarse = _convolution(coarse, outputs, 1)
        self.fine = _convolution(fine, outputs, 1)
        self.both = _convolution(outputs, outputs, 3)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.both(F.interpolate(self.coarse(coarse), fine.shape[2:], mode="bilinear") + self.fine(fine))


def _convolution(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, linear: bool = False
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.Identity() if linear else nn.ReLU(inplace=True),
    )
