"""Images made small and free of their unit, by operations that ONNX has too."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

SIDES = {1: 64, 2: 64, 3: 32}  # of a thumbnail, by its dimensions


def thumbnails(images: Tensor, side: int) -> Tensor:
    """Means over equal areas, without the axes of length 1."""
    lengths = [length for length in images.shape[2:] if length > 1] or [1]
    small = images.float().reshape(*images.shape[:2], *lengths)
    for length in reversed(lengths):
        small = (small @ torch.from_numpy(_area_weights(length, side)).to(small.device)).movedim(-1, 2)
    return small


def thinned(images: Tensor) -> Tensor:
    """A view with enough of a large volume's voxels to judge its anatomy, so that no copy of it is made."""
    steps = [max(length // 96, 1) for length in images.shape[2:]]
    spans = [slice((length - 1) % step // 2, None, step) for length, step in zip(images.shape[2:], steps, strict=True)]
    return images[(slice(None), slice(None), *spans)]


def standardised(maps: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A constant gives zeros, and not its rounding errors at full contrast."""
    mean = maps.mean(axes, keepdim=True)
    offsets = maps - mean
    return offsets / (offsets.square().mean(axes, keepdim=True).sqrt() + 1e-3 * mean.abs() + 1e-20)


@lru_cache(maxsize=16)
def _area_weights(length: int, side: int) -> np.ndarray:
    edges = np.linspace(0, length, side + 1)
    covered = (edges - np.arange(length)[:, None]).clip(0, 1)
    return (np.diff(covered) * side / length).astype(np.float32)
