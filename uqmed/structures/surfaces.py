"""Distances between a mask's outline and its reference's."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from uqmed.structures.masks import Mask, padded


class Distances(NamedTuple):
    """In the spacing's unit. ``inward`` and ``outward`` leave 2.5% of the true outline beyond them, each."""

    surface_dice: float
    hd95: float
    inward: float
    outward: float


def compare_surfaces(
    mask: Mask, truth: Mask, shape: tuple[int, ...], spacing: np.ndarray, tolerance: float, ignored: Mask | None = None
) -> Distances:
    """A surface is a mask's voxels that have a face on the outside, as in MONAI. Neither mask may be empty."""
    (own, _), (true, is_seen) = _surface(mask, shape, None), _surface(truth, shape, ignored)
    to_mask, to_truth = _nearest(true, own, shape, spacing), _nearest(own, true, shape, spacing)
    within = (np.count_nonzero(to_mask <= tolerance) + np.count_nonzero(to_truth <= tolerance)) / (len(own) + len(true))
    is_inside = mask.within(truth.box)[tuple((true - [span.start for span in truth.box]).T)]
    # Where the scan's edge or unannotated voxels cut the reference, its outline says nothing.
    signed = np.where(is_inside, -to_mask, to_mask)[is_seen]
    low, high = np.quantile(signed, [0.025, 0.975]) if len(signed) else (0, 0)
    return Distances(within, max(np.quantile(to_mask, 0.95), np.quantile(to_truth, 0.95)), max(-low, 0), max(high, 0))


def signed_distance(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """From the outline, which runs between the voxels; positive outside. The array's edge is no outline."""
    import SimpleITK as sitk

    long = [axis for axis, side in enumerate(mask.shape) if side > 1]
    if len(long) < 2 or mask.all():
        return np.where(mask, -spacing.min(), spacing.min()).astype(np.float32)
    image = sitk.GetImageFromArray(mask.squeeze().astype(np.uint8))
    image.SetSpacing(spacing[long][::-1].tolist())
    distances = sitk.GetArrayFromImage(sitk.SignedMaurerDistanceMap(image, False, False, True))
    distances -= spacing[long].min() / 2
    return distances.reshape(mask.shape)


def _surface(mask: Mask, shape: tuple[int, ...], ignored: Mask | None) -> tuple[np.ndarray, np.ndarray]:
    """Its voxels' indices, and for each whether it borders on a voxel that is known to lie outside."""
    box = padded(mask.box, 1, shape)
    inside = mask.within(box)
    outside = ~inside if ignored is None else ~(inside | ignored.within(box))
    is_edge, is_seen = np.zeros_like(inside), np.zeros_like(inside)
    for axis in (axis for axis, side in enumerate(shape) if side > 1):
        edge, seen, own, other = (np.moveaxis(each, axis, 0) for each in (is_edge, is_seen, inside, outside))
        for here, there, end in ((slice(1, None), slice(-1), 0), (slice(-1), slice(1, None), -1)):
            edge[here] |= ~own[there]
            edge[end] = True
            seen[here] |= other[there]
    places = np.unravel_index(np.flatnonzero(is_edge & inside), inside.shape)
    return np.column_stack(places) + [span.start for span in box], is_seen[places]


def _nearest(points: np.ndarray, others: np.ndarray, shape: tuple[int, ...], spacing: np.ndarray) -> np.ndarray:
    """Most points of a good mask lie on the other surface, and need no search."""
    own, other = (np.ravel_multi_index(tuple(each.T), shape) for each in (points, others))
    is_apart = ~np.isin(own, other, assume_unique=True)
    distances = np.zeros(len(points))
    if is_apart.any():
        tree = KDTree(others * spacing, leafsize=32, compact_nodes=False, balanced_tree=False)
        distances[is_apart] = tree.query(points[is_apart] * spacing)[0]
    return distances
