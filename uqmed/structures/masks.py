"""Masks that are kept only in a box around them, so that their cost does not grow with the scan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]  # a range of voxels along each axis of space


@dataclass(frozen=True, eq=False)
class Mask:
    """Booleans in the tightest ``box``. An empty mask's has no voxel."""

    values: np.ndarray
    box: Box

    @classmethod
    def of(cls, values: np.ndarray, start: Iterable[int] | Box | None = None) -> Self:
        """From an array whose first voxel lies at ``start``, or which fills that box."""
        if (box := bounding_box(values)) is None:
            return cls.empty(values.ndim)
        starts = [0] * values.ndim if start is None else [getattr(first, "start", first) for first in start]
        moved = (slice(int(span.start + by), int(span.stop + by)) for span, by in zip(box, starts, strict=True))
        return cls(np.array(values[box], bool, order="C"), tuple(moved))

    @classmethod
    def empty(cls, dims: int) -> Self:
        return cls(np.zeros((0,) * dims, bool), (slice(0, 0),) * dims)

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.values))

    def within(self, box: Box) -> np.ndarray:
        """The mask in another box. Do not change the result, which may be a view."""
        if (common := intersection(box, self.box)) == box:
            return self.values[relative(box, self.box)]
        values = np.zeros(sides(box), bool)
        if common:
            values[relative(common, box)] = self.values[relative(common, self.box)]
        return values

    def shared(self, other: "Mask") -> int:
        common = intersection(self.box, other.box)
        return int(np.count_nonzero(self.within(common) & other.within(common))) if common else 0

    def dice(self, other: "Mask") -> float:
        """NaN where both are empty."""
        return 2 * self.shared(other) / total if (total := self.count + other.count) else np.nan

    def __or__(self, other: "Mask") -> "Mask":
        if not (self.count and other.count):
            return self if self.count else other
        box = hull(self.box, other.box)
        return Mask(self.within(box) | other.within(box), box)

    def __sub__(self, other: "Mask | None") -> "Mask":
        if other is None or not intersection(self.box, other.box):
            return self
        return Mask.of(self.values & ~other.within(self.box), self.box)


@dataclass(frozen=True, eq=False)
class Annotation:
    """A case's reference: a mask for each structure, which may overlap, or ``None`` for one that nobody annotated."""

    masks: Sequence[Mask | None]
    shape: tuple[int, ...]
    ignored: Mask | None = None  # voxels that nobody annotated
    raters: Sequence[Sequence[Mask | None]] = ()  # each one's masks, where there are several

    @classmethod
    def agreed(cls, raters: Sequence[Self]) -> Self:
        """Each structure where at least half of those who annotated it have it."""
        masks = [_consensus(*opinions) for opinions in zip(*(rater.masks for rater in raters), strict=True)]
        ignored = [rater.ignored for rater in raters if rater.ignored]
        return cls(masks, raters[0].shape, union(ignored) if ignored else None, [rater.masks for rater in raters])

    @property
    def all_masks(self) -> list[Mask]:
        return [mask for masks in (self.masks, [self.ignored], *self.raters) for mask in masks if mask]

    def with_masks(self, change: Callable[[Mask], Mask], shape: tuple[int, ...]) -> "Annotation":
        masks, (ignored,), *raters = (
            [mask and change(mask) for mask in each] for each in (self.masks, [self.ignored], *self.raters)
        )
        return Annotation(masks, shape, ignored, raters)


def boxes_by_value(labels: np.ndarray) -> dict[int, Box]:
    """Around each value but 0 in a map of whole numbers, in one pass."""
    step = -1 if labels.flags.f_contiguous else 1  # as NIfTI stores it
    boxes = ndimage.find_objects(labels.T if step < 0 else labels)
    return {value: box[::step] for value, box in enumerate(boxes, start=1) if box}


def masks_by_value(labels: np.ndarray, boxes: Mapping[int, Box] | None = None) -> dict[int, Mask]:
    boxes = boxes_by_value(labels) if boxes is None else boxes
    return {value: Mask(np.ascontiguousarray(labels[box] == value), box) for value, box in boxes.items()}


def label_map(masks: Sequence[Mask | None], values: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """Where masks overlap the smaller wins, as a tumour does in its organ."""
    labels = _blank(shape, max(values, default=0))
    for mask, value in _largest_first(masks, values):
        labels[mask.box][mask.values] = value
    return labels


def layered(masks: Sequence[Mask | None], values: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """As few label maps (layer, ...) as hold every mask whole. Masks that do not overlap need one."""
    layers: list[list[tuple[Mask, int]]] = [[]]
    for mask, value in _largest_first(masks, values):
        free = (layer for layer in layers if not any(mask.shared(other) for other, _ in layer))
        if (layer := next(free, None)) is None:
            layers.append(layer := [])
        layer.append((mask, value))
    maps = np.moveaxis(_blank((*shape, len(layers)), max(values)), -1, 0)
    for labels, layer in zip(maps, layers, strict=True):
        for mask, value in layer:
            labels[mask.box][mask.values] = value
    return maps


def union(masks: Iterable[Mask]) -> Mask:
    first, *others = masks
    filled = [mask for mask in (first, *others) if mask.count]
    if len(filled) < 2:
        return filled[0] if filled else first
    values = np.zeros(sides(box := hull(*(mask.box for mask in filled))), bool)
    for mask in filled:
        values[relative(mask.box, box)] |= mask.values
    return Mask(values, box)


def bounding_box(values: np.ndarray) -> Box | None:
    box: Box = ()
    for axis in range(values.ndim):
        if not len(places := np.flatnonzero(values[box].any(tuple({*range(values.ndim)} - {axis})))):
            return None
        box += (slice(int(places[0]), int(places[-1]) + 1),)
    return box


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, side) for side in shape)


def sides(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def hull(*boxes: Box) -> Box:
    """Around those that hold a voxel."""
    filled = [box for box in boxes if all(sides(box))] or boxes[:1]
    return tuple(slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*filled, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if all(side > 0 for side in sides(box)) else None


def relative(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def padded(box: Box, margins: int | Iterable[int], shape: Sequence[int]) -> Box:
    each = zip(box, np.broadcast_to(margins, len(box)).tolist(), shape, strict=True)  # type: ignore[arg-type]
    return tuple(slice(max(span.start - margin, 0), min(span.stop + margin, side)) for span, margin, side in each)


def _blank(shape: Sequence[int], highest: int) -> np.ndarray:
    """In the order of a NIfTI file, which is then written without a copy."""
    return np.zeros(shape, np.uint8 if highest < 256 else np.int32, order="F")


def _largest_first(masks: Sequence[Mask | None], values: Sequence[int]) -> list[tuple[Mask, int]]:
    drawn = [(mask, value) for mask, value in zip(masks, values, strict=True) if mask and mask.count]
    return sorted(drawn, key=lambda pair: -pair[0].count)


def _consensus(*opinions: Mask | None) -> Mask | None:
    if not (given := [mask for mask in opinions if mask]):
        return None
    box = hull(*(mask.box for mask in given))
    votes = reduce(np.add, (mask.within(box).astype(np.uint8) for mask in given))
    return Mask.of(votes >= len(given) / 2, box)
