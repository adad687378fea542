"""Filling the contours of an RTSTRUCT."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from skimage.draw import polygon

from uqmed.errors import InputError
from uqmed.io.dicom.uneven import acquired_index, as_acquired
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.scan import Scan
from uqmed.structures import Mask

PLANE_TOLERANCE = 0.25  # slices


class Contours(NamedTuple):
    contours: list[np.ndarray]  # closed, in LPS
    is_xor: bool = False  # its contours cancel wherever they overlap


def fill_contours(path: Path, structure: Contours, like: Scan) -> Mask:
    """Mark the voxels whose centres lie in or on the contours. A contour within another is a hole."""
    if not (contours := structure.contours):
        return Mask.empty(3)
    to_index = np.linalg.solve(like.affine, LPS_TO_RAS)[:3]
    # Rounding puts a contour that was drawn through voxel centres back on them.
    outlines = [np.round(points @ to_index[:, :3].T + to_index[:, 3], 2) for points in contours]
    for outline in outlines if like.acquired is not None else ():
        outline[:, 2] = acquired_index(outline[:, 2], like)
    axis = 2 - int(np.max([np.ptp(outline, axis=0) for outline in outlines], axis=0)[::-1].argmin())
    planes = np.moveaxis(mask := np.zeros(as_acquired(like).shape, bool), axis, 0)
    areas: dict[int, list[np.ndarray]] = defaultdict(list)
    for outline in outlines:
        height = round(outline[0, axis])
        in_plane = np.delete(outline, axis, axis=1)
        is_on_slice = 0 <= height < len(planes) and np.abs(outline[:, axis] - height).max() <= PLANE_TOLERANCE
        if not is_on_slice or (in_plane < -1).any() or (in_plane > planes.shape[1:]).any():
            raise InputError(
                f"{path} has contours outside its image, or between its slices. "
                "Pair it with the series that it was drawn on."
            )
        rows, columns = polygon(in_plane[:, 0], in_plane[:, 1], shape=planes.shape[1:])
        areas[height].append(rows * planes.shape[2] + columns)
    steps = np.diff(sorted(areas))
    if len(steps) > 2 and steps.min() == steps.max() > 1:
        raise InputError(
            f"{path} has contours on only one slice in {steps[0]}, which would give a striped mask. "
            "Pair it with the series that it was drawn on, or interpolate the contours."
        )
    for height, on_slice in areas.items():
        planes[height] = _combined(on_slice, planes.shape[1:], is_xor=structure.is_xor)
    return Mask.of(mask)


def _combined(areas: list[np.ndarray], shape: tuple[int, ...], *, is_xor: bool) -> np.ndarray:
    """Areas are flat indices. Those that are repeated, or overlap in part, are no holes in one another."""
    plane = np.zeros(shape, bool)
    if not is_xor:
        areas = sorted({area.tobytes(): area for area in areas}.values(), key=len, reverse=True)
    for area in areas:
        covered = plane.flat[area]
        plane.flat[area] = ~covered if is_xor else not covered.all()
    return plane
