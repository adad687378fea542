"""Bringing one image onto the grid of another."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from uqmed.errors import InputError
from uqmed.io.refusals import size_text
from uqmed.io.scan import Scan

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
LATTICE_TOLERANCE = 0.05  # voxels: above the rounding in any header, below any shift that matters


@dataclass(frozen=True)
class Placement:
    """An array turned to the axes of a grid, and the voxel of that grid at which it starts."""

    array: np.ndarray
    start: np.ndarray

    def overlap(self, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], np.ndarray]:
        """The region of the grid that the array reaches, and the part of the array that lies there."""
        low = np.clip(self.start, 0, shape)
        high = np.clip(self.start + self.array.shape[1:], 0, shape)
        own = map(slice, np.maximum(low - self.start, 0), np.maximum(high - self.start, 0))
        return tuple(map(slice, low, high)), self.array[:, *own]


def place_on_lattice(scan: Scan, like: Scan) -> Placement | None:
    """Flip and permute a volume to ``like``'s axes; None unless all its voxel centres fall on ``like``'s lattice."""
    if scan.is_picture or like.is_picture:
        return None
    to_like = np.linalg.solve(like.affine, scan.affine)[:3]
    # An axis of one voxel has no spacing or direction to compare.
    long_axes = [axis for axis in range(3) if scan.shape[axis] > 1]
    targets = {axis: int(np.abs(to_like[:, axis]).argmax()) for axis in long_axes}
    if len(set(targets.values())) < len(targets):
        return None
    spare = iter(set(range(3)) - set(targets.values()))
    ideal = np.zeros((3, 4))
    ideal[:, 3] = np.round(to_like[:, 3])
    for axis in range(3):
        target = targets[axis] if axis in targets else next(spare)
        ideal[target, axis] = -1 if to_like[target, axis] < 0 else 1
    ends = corners(scan.shape)
    if np.abs((to_like - ideal) @ ends).max() > LATTICE_TOLERANCE:
        return None
    flipped = np.flip(scan.array, tuple(axis + 1 for axis in range(3) if ideal[:, axis].sum() < 0))
    turned = flipped.transpose(0, *(np.abs(ideal[:, :3]).argmax(axis=1) + 1))
    return Placement(turned, (ideal @ ends).min(axis=1).astype(int))


def reoriented(scan: Scan, like: Scan) -> np.ndarray | None:
    """``scan``'s values on ``like``'s grid, or None if more differs than the order and sense of their axes."""
    if is_same_grid(scan, like) or (like.is_picture and scan.shape == like.shape):
        return scan.array
    placement = place_on_lattice(scan, like)
    if placement is None or placement.array.shape[1:] != like.shape or placement.start.any():
        return None
    # Always a copy: NumPy calls a flipped axis of length 1 contiguous, while torch refuses its negative stride.
    return placement.array.copy()


def paste(array: np.ndarray, patch: Scan, grid: Scan) -> np.ndarray:
    """Put ``array`` (channel, *patch.shape) on ``grid`` without interpolation, with zeros where it does not reach.

    The two must share a voxel lattice, in any order of axes. Where they are one grid, ``array`` itself is returned.
    """
    if array.shape[1:] != patch.shape:
        raise ValueError(f"Expected a map of shape (channel, {patch.shape}), got {array.shape}.")
    if is_same_grid(patch, grid):
        return array
    if (placement := place_on_lattice(replace(patch, array=array), grid)) is None:
        raise ValueError("The patch does not lie on the voxels of the grid.")
    region, part = placement.overlap(grid.shape)
    pasted = np.zeros((len(array), *grid.shape), array.dtype)
    pasted[:, *region] = part
    return pasted


def resample_like(scan: Scan, like: Scan) -> Scan:
    """Put ``scan`` on ``like``'s grid: exactly where only the axes' order differs, else by linear interpolation.

    Voxels outside ``scan``'s field of view become 0; ``covered`` tells which.
    """
    if (exact := reoriented(scan, like)) is not None:
        return Scan(exact, like.affine, like.dicom)
    inside = _field_of_view(scan, like)
    if not inside.any():
        raise InputError("The images of this case do not overlap in space. Check the pairing, or register them first.")
    from scipy.ndimage import affine_transform

    to_scan = np.linalg.solve(scan.affine, like.affine)
    array = np.empty((len(scan.array), *like.shape), np.float32)
    for channel, output in zip(scan.array, array, strict=True):
        affine_transform(channel, to_scan, output_shape=like.shape, output=output, order=1, mode="nearest")
        output *= inside
    return Scan(array, like.affine, like.dicom)


def covered(scan: Scan, like: Scan) -> np.ndarray | None:
    """The voxels of ``like`` inside ``scan``'s field of view, or None when that is all of them."""
    inside = None if reoriented(scan, like) is not None else _field_of_view(scan, like)
    return None if inside is None or inside.all() else inside


def is_same_grid(scan: Scan, like: Scan) -> bool:
    return scan.shape == like.shape and np.array_equal(scan.affine, like.affine)


def _field_of_view(scan: Scan, like: Scan) -> np.ndarray:
    if scan.is_picture or like.is_picture:
        raise InputError(
            f"The images of this case have the sizes {size_text(like.shape)} and {size_text(scan.shape)}. "
            "Pictures have no position to resample by, so save them at one size."
        )
    to_scan = np.linalg.solve(scan.affine, like.affine)
    j, k = np.ogrid[: like.shape[1], : like.shape[2]]
    inside = np.ones(like.shape, bool)
    for row, length in zip(to_scan[:3], scan.shape, strict=True):
        from_centre = row[1] * j + row[2] * k + row[3] - (length - 1) / 2
        for i, plane in enumerate(inside):  # plane by plane, as a large volume's coordinates take gigabytes
            plane &= np.abs(from_centre + row[0] * i) <= length / 2 + 1e-6
    return inside


def corners(shape: tuple[int, ...]) -> np.ndarray:
    return np.array(list(itertools.product(*((0, length - 1) for length in shape), [1]))).T
