"""A network for the object at the centre of a stack of slices."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from monai.networks.nets import DynUNet
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTHS = (8, 16, 32, 64, 96)
_SUMMARY = 8  # channels that describe the centre to the last layer


class NoduleNet(nn.Module):
    """Says whether the object is in a slice, and where. A pixel's logit is the lesser of the two answers.

    It takes each slice with its two neighbours, as ``WithNeighboursd`` gives them, and looks at one neighbour at a
    time. So it cannot tell where a stack ends, which in LIDC's patch set is where the readers' outlines end.
    In training it takes one neighbour at random, and gives both answers apart, for ``PresenceLoss``.

    Example:
        >>> logits = NoduleNet(in_channels=1, out_channels=2).eval()(torch.zeros(4, 3, 64, 64))
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        levels = (nn.Sequential(_convolution(fine, coarse, 2), _convolution(coarse, coarse)) for fine, coarse in steps)
        self.encoder = nn.ModuleList([_convolution(2 * in_channels, _WIDTHS[0]), *levels])
        self.summary = nn.Conv2d(_WIDTHS[-2] + _WIDTHS[-1], _SUMMARY, 1)
        self.narrowing = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in reversed(steps))
        self.decoder = nn.ModuleList(_convolution(fine, fine) for fine, _ in reversed(steps))
        self.head = nn.Conv2d(_WIDTHS[0] + _SUMMARY, 2 * (out_channels - 1), 1)

    def forward(self, slices: Tensor) -> Tensor:
        own, below, above = slices.chunk(3, dim=1)
        if self.training:
            is_below = torch.rand(len(own), 1, 1, 1, device=own.device) < 0.5
            features = self._features(own, torch.where(is_below, below, above))
        else:  # with half a turn between the two passes, so that they err differently
            turned = self._features(own.flip(2, 3), above.flip(2, 3)).flip(2, 3)
            features = (self._features(own, below) + turned) / 2
        where, whether = self.head(features).chunk(2, dim=1)
        whether = _centre(whether).expand_as(where)
        answers = [where, whether] if self.training else [torch.minimum(where, whether)]
        return torch.cat([torch.zeros_like(where[:, :1]), *answers], dim=1)

    def _features(self, own: Tensor, neighbour: Tensor) -> Tensor:
        maps = [torch.cat([own, neighbour], dim=1)]
        for level in self.encoder:
            maps.append(level(maps[-1]))
        summary = self.summary(torch.cat([_centre(maps[-2]), _centre(maps[-1])], dim=1))
        merged = maps.pop()
        for narrow, merge in zip(self.narrowing, self.decoder, strict=True):
            finer = maps.pop()
            merged = merge(finer + F.interpolate(narrow(merged), finer.shape[2:]))
        return torch.cat([merged, summary.expand(-1, -1, *merged.shape[2:])], dim=1)


def nodule_network(in_channels: int, out_channels: int, filters: Sequence[int] | None) -> nn.Module:
    """MONAI's ``DynUNet`` with these filters, which sees single slices, or without any a ``NoduleNet``."""
    if not filters:
        return NoduleNet(in_channels, out_channels)
    halvings = [2] * (len(filters) - 1)
    return DynUNet(
        2, in_channels, out_channels, [3] * len(filters), [1, *halvings], halvings, filters, norm_name="batch"
    )


def _centre(maps: Tensor) -> Tensor:
    rows, columns = (slice(max(side // 2 - 1, 0), side // 2 + 1) for side in maps.shape[2:])
    return maps[:, :, rows, columns].mean((2, 3), keepdim=True)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )
