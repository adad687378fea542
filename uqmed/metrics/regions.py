"""The regions that figures are given in beside the whole image, whose background flatters everything."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F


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
        return ndimage.binary_fill_holes(mask)
    cross = ndimage.generate_binary_structure(2, 1)
    return np.any([ndimage.binary_fill_holes(mask, np.expand_dims(cross, axis)) for axis in range(3)], axis=0)


def near(masks: Tensor, reach: int = 5) -> Tensor:
    """The voxels within ``reach`` voxels of any of one case's (1, structure, ...) masks."""
    union = masks[0].any(0).cpu().numpy()
    region = np.zeros_like(union)
    for box in ndimage.find_objects(union.view(np.uint8)):
        around = tuple(slice(max(side.start - reach, 0), side.stop + reach) for side in box)
        region[around] = ndimage.distance_transform_edt(~union[around]) <= reach
    return torch.from_numpy(region)[None, None].to(masks.device)
