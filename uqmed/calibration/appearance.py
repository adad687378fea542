"""What an image looks like before any preprocessing, which can hide its kind from the network."""

import math

import numpy as np
import torch
from torch import Tensor

from uqmed.calibration.thumbnails import SIDES, standardised, thumbnails

_LEVELS = (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0)  # standard deviations from the mean
_SCALES = 4
SKETCH_SIDE = 16


def appearance(images: Tensor) -> Tensor:
    """Seventeen statistics of each image in a batch: its colour, histogram, contrast at four scales, and layout.

    None depends on the intensities' unit, on the order and sense of the axes, or on a resolution above the thumbnail's.
    """
    sides = [side for side in images.shape[2:] if side > 1] or [2]
    side = SIDES[min(len(sides), 3)]
    small = thumbnails(images, side)
    axes = tuple(range(2, small.ndim))
    joint, grey = standardised(small, (1, *axes)), standardised(standardised(small, axes).mean(1, True), axes)
    tint = joint - joint.mean(1, keepdim=True)
    found = [(tint.abs().mean((1, *axes)) + 0.03).log(), tint[:, 0].flatten(1).mean(1), tint[:, -1].flatten(1).mean(1)]
    shares = (4 * (grey.flatten(1)[:, None] - grey.new_tensor(_LEVELS)[:, None])).sigmoid().mean(2)
    found += shares.unbind(1)
    finer = grey
    for _ in range(_SCALES):
        halves = finer.reshape(len(grey), *[size for length in finer.shape[2:] for size in (length // 2, 2)])
        coarser = halves.mean(tuple(range(2, halves.ndim, 2)), keepdim=True)
        found.append(((halves - coarser).square().flatten(1).mean(1) + 1e-4).log() / 2)
        finer = coarser.reshape(len(grey), 1, *coarser.shape[1::2])
    symmetry = torch.stack([(grey * grey.flip(axis)).flatten(1).mean(1) for axis in axes])
    centre = grey[(slice(None),) * 2 + (slice(side // 4, -side // 4),) * len(axes)].flatten(1).mean(1)
    coarseness = torch.full_like(centre, math.log(min(max(sides), side) / side))
    return torch.stack([*found, symmetry.amax(0), symmetry.amin(0), centre, coarseness], dim=1)


def sketch(image: Tensor) -> str:
    """The fine structure of one picture as hexadecimal bits, which neighbouring slices share. A volume has none."""
    if sum(side > 1 for side in image.shape[2:]) != 2:
        return ""
    small = thumbnails(image, SKETCH_SIDE + 2)[0].mean(0).cpu().numpy()
    around = small[:-2, 1:-1] + small[2:, 1:-1] + small[1:-1, :-2] + small[1:-1, 2:]
    return np.packbits(4 * small[1:-1, 1:-1] > around).tobytes().hex()
