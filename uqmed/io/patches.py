"""Cutting a patch out of a volume, and putting a map of it back."""

import numpy as np

from uqmed.io.grids import is_same_grid, place_on_lattice
from uqmed.io.scan import Scan


def paste(array: np.ndarray, patch: Scan, grid: Scan) -> np.ndarray:
    """Put ``array`` (channel, *patch.shape) on ``grid`` without interpolation, with zeros where it does not reach.

    The two must share a voxel lattice, in any order of axes. Where they are one grid, ``array`` itself is returned.
    """
    if array.shape[1:] != patch.shape:
        raise ValueError(f"Expected a map of shape (channel, {patch.shape}), got {array.shape}.")
    if is_same_grid(patch, grid):
        return array
    placement = None if patch.is_picture or grid.is_picture else place_on_lattice(Scan(array, patch.affine), grid)
    if placement is None:
        raise ValueError("The patch does not lie on the voxels of the grid.")
    region, part = placement.overlap(grid.shape)
    pasted = np.zeros((len(array), *grid.shape), array.dtype)
    pasted[:, *region] = part
    return pasted


def empty_grid(shape: tuple[int, ...], affine: np.ndarray) -> Scan:
    """A grid without channels, which takes no memory."""
    return Scan(np.empty((0, *shape), np.float32), affine)
