"""Cleaning masks that are shaped (batch, structure, row, column[, slice])."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor


def without_specks(masks: Tensor, smallest: int) -> Tensor:
    """Empty each slice in which a structure has fewer than ``smallest`` pixels."""
    return masks & (masks.sum((2, 3), keepdim=True) >= smallest)


def central_object(masks: Tensor) -> Tensor:
    """In a stack of slices, keep the connected object that comes nearest to the centre. One slice stays as it is."""
    if masks.ndim < 5 or masks.shape[-1] == 1:
        return masks
    kept = masks.cpu().numpy().copy()
    for mask in kept.reshape(-1, *kept.shape[2:]):
        if len(voxels := np.argwhere(mask)):
            objects = ndimage.label(mask)[0]
            nearest = voxels[np.square(voxels - (np.array(mask.shape) - 1) / 2).sum(1).argmin()]
            mask &= objects == objects[tuple(nearest)]
    return torch.from_numpy(kept).to(masks.device)
