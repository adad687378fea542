"""The regions that figures are given in beside the whole image, whose background flatters everything."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

NEAR = 5  # voxels


def foreground(image: Tensor, size: torch.Size, level: float | None) -> Tensor:
    """Where one (1, channel, ...) input exceeds a share of its range, with holes filled, on a grid of ``size``.

    The range ends at the 99.9th percentile, so that a few bright voxels do not shrink the head.
    """
    everything = torch.ones((1, 1, *size), dtype=torch.bool, device=image.device)
    if level is None:
        return everything
    mask = np.zeros(image.shape[2:], dtype=bool)
    for channel in image[0].float().cpu().numpy():
        low, high = channel.min(), np.quantile(channel, 0.999, method="higher")
        mask |= channel > low + level * (high - low)
    if not mask.any():
        return everything
    filled = _filled(np.atleast_1d(mask.squeeze())).reshape(mask.shape)
    return F.interpolate(torch.from_numpy(filled)[None, None].to(torch.uint8), tuple(size)).bool().to(image.device)


def _filled(mask: np.ndarray) -> np.ndarray:
    """A volume is filled slice by slice in every direction, as a ventricle that runs through a slab is open in 3D."""
    if mask.ndim < 3:
        return _with_holes(mask, range(mask.ndim))
    return np.logical_or.reduce([_with_holes(mask, axes) for axes in combinations(range(3), 2)])


def _with_holes(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Adds what cannot reach the border along ``axes``. SciPy's ``binary_fill_holes`` takes several times as long."""
    structure = np.zeros((3,) * mask.ndim, bool)
    for axis in axes:
        structure[tuple(slice(None) if other == axis else 1 for other in range(mask.ndim))] = True
    gaps, count = ndimage.label(~mask, structure)
    is_inside = np.ones(count + 1, bool)
    for axis in axes:
        is_inside[gaps.take([0, -1], axis)] = False
    is_inside[0] = True  # the mask itself
    return is_inside[gaps]


def near(masks: Tensor, reach: int = NEAR) -> Tensor:
    """The voxels within ``reach`` voxels of any of one case's (1, structure, ...) masks."""
    # Squared distances add up axis by axis, and those beyond the reach need not be right.
    far = reach**2 + 1
    squared = (~masks.any(1, keepdim=True)).to(torch.uint8 if 2 * far < 256 else torch.int32).mul_(far)
    for axis, length in enumerate(masks.shape[2:], start=2):
        before = squared.clone()
        for step in range(1, min(reach, length - 1) + 1):
            further = before + step**2
            for here, there in ((0, step), (step, 0)):
                squared.narrow(axis, here, length - step).clamp_max_(further.narrow(axis, there, length - step))
    return (far - squared).bool()
