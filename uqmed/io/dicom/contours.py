"""Filling the contours of an RTSTRUCT."""

from pathlib import Path

import numpy as np
from skimage.draw import polygon

from uqmed.errors import InputError
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.scan import Scan

PLANE_TOLERANCE = 0.25  # slices


def fill_contours(path: Path, contours: list[np.ndarray], like: Scan) -> np.ndarray:
    """Mark the voxels whose centres lie in or on the contours, given in LPS. A contour within another is a hole."""
    mask = np.zeros(like.shape, bool)
    if not contours:
        return mask
    to_index = np.linalg.solve(like.affine, LPS_TO_RAS)[:3]
    # Rounding puts a contour that was drawn through voxel centres back on them.
    outlines = [np.round(points @ to_index[:, :3].T + to_index[:, 3], 2) for points in contours]
    axis = 2 - int(np.max([np.ptp(outline, axis=0) for outline in outlines], axis=0)[::-1].argmin())
    planes = np.moveaxis(mask, axis, 0)
    for outline in outlines:
        height = round(outline[0, axis])
        in_plane = np.delete(outline, axis, axis=1)
        is_on_slice = 0 <= height < len(planes) and np.abs(outline[:, axis] - height).max() <= PLANE_TOLERANCE
        if not is_on_slice or (in_plane < -1).any() or (in_plane > planes.shape[1:]).any():
            raise InputError(
                f"{path} has contours outside its image, or between its slices. "
                "Pair it with the series that it was drawn on."
            )
        planes[height][polygon(in_plane[:, 0], in_plane[:, 1], shape=planes.shape[1:])] ^= True
    return mask
