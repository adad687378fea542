"""The numbers that describe a structure's mask: its place, size and form, and how it lies in the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
from scipy import ndimage

from uqmed.structures.edges import alignment
from uqmed.structures.masks import Mask, padded, union

PLACE, CUT = ("x", "y", "z"), ("cut_x", "cut_y", "cut_z")
SPREAD, SKEW = ("spread_x", "spread_y", "spread_z"), ("skew_x", "skew_y", "skew_z")
FORM = ("volume", *SPREAD, *SKEW, "compactness", "pieces", "exposure", "steps")
LOOKS = ("intensity", "texture", "contrast", "likeness")
COLUMNS = (*PLACE, *CUT, *FORM, *LOOKS, "area", "alignment")

_CT_AIR = -500
_FACES = 512  # enough for the alignment
_SPECK = 0.05  # of the largest piece


@dataclass(frozen=True, eq=False)
class Space:
    """A grid of three axes, or a picture's two, with an affine to the units that structures are measured in."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def of(cls, shape: Sequence[int], affine: np.ndarray | None) -> Self:
        """Without an affine the unit is a hundredth of the longest side, as pictures come in any resolution."""
        return cls(tuple(shape), np.diag([*[100 / max(shape)] * 3, 1]) if affine is None else affine)

    @cached_property
    def voxel(self) -> float:
        """Its volume, or in a single slice its area."""
        return float(self.spacing[self.long_axes].prod())

    @cached_property
    def axes(self) -> np.ndarray:
        return self.affine[:3, : len(self.shape)]

    @cached_property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.axes, axis=0)

    @cached_property
    def long_axes(self) -> list[int]:
        return [axis for axis, side in enumerate(self.shape) if side > 1] or [0]

    @cached_property
    def fine_axes(self) -> list[int]:
        """Without one across thick slices, where any outline has steps."""
        return [axis for axis in self.long_axes if self.spacing[axis] < 3 * self.spacing[self.long_axes].min()]

    def index_of(self, point: np.ndarray) -> np.ndarray:
        return np.linalg.pinv(self.axes) @ (point - self.affine[:3, 3])

    def holds(self, point: np.ndarray, reach: np.ndarray) -> bool:
        """Whether the grid comes within ``reach`` of the point, along each of the patient's axes."""
        index, slack = self.index_of(point), np.abs(np.linalg.pinv(self.axes)) @ reach
        return all(-slack[axis] <= index[axis] <= self.shape[axis] - 1 + slack[axis] for axis in self.long_axes)


def describe(masks: Sequence[Mask | None], space: Space, image: np.ndarray | None = None) -> np.ndarray:
    """(structure, column), with NaN for an empty mask and for what needs the image. Sizes are logarithms."""
    table = np.full((len(masks), len(COLUMNS)), np.nan)
    if not (drawn := {index: mask for index, mask in enumerate(masks) if mask and mask.count}):
        return table
    everything, levels = union(drawn.values()), None if image is None else _levels(image)
    for index, mask in drawn.items():
        box = padded(mask.box, 1, space.shape)
        inside = mask.within(box)
        inner, outer, weights = _faces(inside, space)
        body, apart = _without_specks(mask)
        found = _size_and_place(body, space) | {"pieces": apart, "steps": _steps(mask, space)}
        area = max(weights.sum(), 1e-6)
        found |= {"area": np.log(area), "compactness": np.log(area) - found["volume"] * (1 - 1 / len(space.long_axes))}
        found["exposure"] = 1 - weights @ everything.within(box).ravel()[outer] / area
        if image is not None and levels is not None:
            values = (np.ascontiguousarray(image[box], np.float32) - levels[0]) / levels[1]
            found |= _looks(values[inside], values.ravel()[inner], values.ravel()[outer], weights / area)
            some = np.concatenate([side[:: len(side) // _FACES + 1] for side in (inner, outer)])
            points = np.column_stack(np.unravel_index(some, inside.shape)) + [span.start for span in box]
            found["alignment"] = alignment(mask, image, points, {axis: space.spacing[axis] for axis in space.fine_axes})
        table[index] = [found.get(name, np.nan) for name in COLUMNS]
    return table


def columns(table: np.ndarray, *names: str) -> np.ndarray:
    return table[..., [COLUMNS.index(name) for name in names]]


def _size_and_place(mask: Mask, space: Space) -> dict[str, float]:
    """From the mask's projections, so that no list of its voxels is made."""
    dims, count = mask.values.ndim, mask.count
    bytes_ = mask.values.view(np.uint8)
    planes = {
        pair: bytes_.sum(tuple({*range(dims)} - {*pair}), dtype=np.int32) for pair in combinations(range(dims), 2)
    }
    profiles = [
        next((plane.sum(1 - pair.index(axis)) for pair, plane in planes.items() if axis in pair), bytes_)
        for axis in range(dims)
    ]
    centre = np.array([profile @ np.arange(len(profile)) / count for profile in profiles])
    offsets = [np.arange(len(profile)) - middle for profile, middle in zip(profiles, centre, strict=True)]
    covariance = np.diag(
        [profile @ offset**2 / count + 1 / 12 for profile, offset in zip(profiles, offsets, strict=True)]
    )
    for (first, second), plane in planes.items():
        covariance[first, second] = covariance[second, first] = offsets[first] @ plane @ offsets[second] / count
    is_cut = [
        side > 1 and (span.start == 0 or span.stop == side) for span, side in zip(mask.box, space.shape, strict=True)
    ]
    directions = space.axes / space.spacing
    found = (
        space.axes @ (centre + [span.start for span in mask.box]) + space.affine[:3, 3],
        np.abs(directions) @ is_cut > 0.5,
        np.log(np.diag(space.axes @ covariance @ space.axes.T) + 1e-6) / 2,
        directions @ [_skew(profile) for profile in profiles],
    )
    named = dict(zip((*PLACE, *CUT, *SPREAD, *SKEW), np.concatenate(found).tolist(), strict=True))
    return named | {"volume": float(np.log(count * space.voxel))}


def _skew(profile: np.ndarray) -> float:
    """From quantiles, as one far speck would decide a third moment."""
    sums = np.append(0, profile.cumsum())
    low, middle, high = np.interp(np.array([0.05, 0.5, 0.95]) * sums[-1], sums, np.arange(len(sums)))
    return float((high + low - 2 * middle) / (high - low))


def _faces(inside: np.ndarray, space: Space) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each face of the outline, the flat indices of the voxels inside and outside it, and its area."""
    flat, parts = inside.ravel(), []
    for axis in space.long_axes:
        stride = int(np.prod(inside.shape[axis + 1 :]))
        lower = np.flatnonzero(flat[:-stride] != flat[stride:])
        lower = lower[lower // stride % inside.shape[axis] < inside.shape[axis] - 1]
        area = space.voxel / space.spacing[axis]
        parts.append((lower + stride * ~flat[lower], lower + stride * flat[lower], np.full(len(lower), area)))
    inner, outer, weights = map(np.concatenate, zip(*parts, strict=True))
    return inner, outer, weights


def _without_specks(mask: Mask) -> tuple[Mask, float]:
    """A far speck would decide the extent. Also gives the share of the mask that is apart from its largest piece."""
    pieces, count = ndimage.label(mask.values, np.ones((3,) * mask.values.ndim))
    if count == 1:
        return mask, 0.0
    sizes = np.bincount(pieces[mask.values])
    return Mask.of((sizes >= _SPECK * sizes.max())[pieces], mask.box), 1 - sizes.max() / mask.count


def _steps(mask: Mask, space: Space) -> float:
    """The largest share of the mask's widest section that ends at one plane, as where it was cut off."""
    shares = [0.0]
    for axis in space.fine_axes:
        sections = np.count_nonzero(mask.values, axis=tuple({*range(mask.values.ndim)} - {axis}))
        ends = sections[:1] * (mask.box[axis].start == 0), sections[-1:] * (mask.box[axis].stop == space.shape[axis])
        shares.append(np.abs(np.diff(np.concatenate([ends[0], sections, ends[1]]))).max() / sections.max())
    return float(max(shares))


def _levels(image: np.ndarray) -> tuple[float, float]:
    """An offset and a unit. A CT's values mean the same in every scan, and any other image's are relative."""
    step = max(round((image.size / 2**18) ** (1 / image.ndim)), 1)
    low, high = np.quantile(image[(slice(None, None, step),) * image.ndim], [0.01, 0.99]).tolist()
    return (0.0, 100.0) if low < _CT_AIR else (low, (high - low) / 4 or 1.0)


def _looks(voxels: np.ndarray, inner: np.ndarray, outer: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    low, middle, high = np.quantile(voxels[:: len(voxels) // 2**16 + 1], [0.1, 0.5, 0.9]).tolist()
    return {
        "intensity": np.arcsinh(middle),
        "texture": np.log(high - low + 0.05),
        "contrast": np.arcsinh(weights @ (inner - outer)),
        "likeness": weights @ ((low <= outer) & (outer <= high)),  # as where a mask stops short
    }
