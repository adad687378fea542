"""Label files as lists of segments, of which only those that are asked for get drawn."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from uqmed.errors import InputError
from uqmed.io.grids import is_same_grid, place_on_lattice
from uqmed.io.labels import whole_values
from uqmed.io.refusals import describe, size_text
from uqmed.io.scan import Scan, Source
from uqmed.structures.masks import Mask, boxes_by_value, intersection, masks_by_value, sides, union, whole
from uqmed.structures.matching import Segment

_MOST_VALUES, _MOST_COVERS = 2000, 32  # the second: how often the values' boxes may cover the grid
_SLICERS_OWN_NAME = re.compile(r"(Segment_\d+)?")


class LabelFile(ABC):
    def __init__(self, source: Source, segments: Sequence[Segment], doubts: tuple[str, ...] = ()) -> None:
        self.source = source
        self.segments = segments
        self.doubts = doubts

    @property
    def is_named(self) -> bool:
        return any(segment.names for segment in self.segments)

    @property
    def grid(self) -> Scan:
        """For a case without an image."""
        raise InputError(f"{describe(self.source)} has no grid of its own. Give the image that it was drawn on.")

    @abstractmethod
    def draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        """These segments on an image's grid. A mask is flipped and permuted to fit it, but never interpolated."""


class LabelImage(LabelFile):
    """A map of label values. ``may_be_cropped`` marks a format that covers only what was drawn."""

    def __init__(self, source: Source, scan: Scan, drawn: Sequence[tuple[Segment, Mask]], may_be_cropped: bool) -> None:
        super().__init__(source, [segment for segment, _ in drawn], scan.doubts)
        self.masks = [mask for _, mask in drawn]
        self._grid = replace(scan, array=Scan.blank(scan.shape, scan.affine).array)
        self._may_be_cropped = may_be_cropped

    @classmethod
    def of(cls, source: Source, scan: Scan, names: Mapping[int, str] = {}, *, may_be_cropped: bool = False) -> Self:
        """Only a map with ``names`` may have several layers."""
        if len(scan.array) > 1 and not names:
            raise InputError(
                f"{describe(source)} has {len(scan.array)} channels. Save the labels as one map, or as a folder with "
                "a file for each structure."
            )
        layers, empty = _layers(source, scan), Mask.empty(len(scan.shape))
        drawn = [
            (
                Segment((names.get(value, str(value)),) if names else (), value),
                union([empty, *(layer[value] for layer in layers if value in layer)]),
            )
            for value in sorted({*names, *(value for layer in layers for value in layer)})
        ]
        return cls(source, scan, drawn, may_be_cropped)

    @classmethod
    def of_slicer(cls, path: Path, scan: Scan, segments: Sequence[tuple[str, int, int]]) -> Self:
        """``segments`` has the name, layer and value of each."""
        is_named = not all(_SLICERS_OWN_NAME.fullmatch(name) for name, _, _ in segments)
        if not is_named and len(scan.array) == 1:
            return cls.of(path, scan, may_be_cropped=True)
        if not segments:
            return cls.of(path, scan)
        layers, empty = _layers(path, scan), Mask.empty(len(scan.shape))
        # Label values may start again in each layer, and then only the order tells nameless segments apart.
        is_distinct = len({value for *_, value in segments}) == len(segments)
        drawn = [
            (
                Segment((name or f"Segment_{number}",) if is_named else (), value if is_distinct else number),
                layers[layer].get(value, empty),
            )
            for number, (name, layer, value) in enumerate(segments, start=1)
        ]
        return cls(path, scan, [pair for pair in drawn if is_named or pair[1].count], may_be_cropped=True)

    @property
    def grid(self) -> Scan:
        return self._grid

    def draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        own, masks = self._grid, [self.masks[place] for place in places]
        if is_same_grid(own, like) or (like.is_picture and own.shape == like.shape):
            return masks
        placement = place_on_lattice(own, like)
        fits = placement and placement.array.shape[1:] == like.shape and not placement.start.any()
        # Slicer saves an empty segmentation as one voxel, anywhere.
        is_empty = not like.is_picture and not any(mask.count for mask in self.masks)
        if fits or (self._may_be_cropped and (placement or is_empty)):
            placed = [placed_mask(mask, own.affine, like) for mask in masks]
            if None not in placed:
                return [mask for mask in placed if mask]
        raise InputError(
            f"{describe(self.source)} {_mismatch(own, like)}. "
            "Check that the two belong together, or export the mask on the image's grid."
        )


class MaskFolder(LabelFile):
    """A file for each structure, under its name."""

    def __init__(self, folder: Path, files: Mapping[Path, str], open_file: Callable[[Path], LabelFile]) -> None:
        super().__init__(folder, [Segment((name,)) for name in files.values()])
        self._files = list(files)
        self._open = open_file

    @cached_property
    def grid(self) -> Scan:
        return self._open(self._files[0]).grid

    def draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        masks = []
        for path in (self._files[place] for place in places):
            file = self._open(path)
            drawn = [mask for mask in file.draw(range(len(file.segments)), like) if mask.count]
            if len(drawn) > 1:
                raise InputError(
                    f"{path} holds {len(drawn)} label values, while a folder has one structure in each file. "
                    "Name the label map itself."
                )
            masks.append(drawn[0] if drawn else Mask.empty(len(like.shape)))
            self.doubts = tuple(dict.fromkeys(self.doubts + file.doubts))
        return masks


def _layers(source: Source, scan: Scan) -> list[dict[int, Mask]]:
    layers = [(layer, boxes_by_value(layer)) for layer in whole_values(source, scan)]
    sizes = [math.prod(sides(box)) for _, boxes in layers for box in boxes.values()]
    if len(sizes) > _MOST_VALUES or sum(sizes) > max(_MOST_COVERS * scan.array.size, 2**26):
        raise InputError(f"{describe(source)} holds {len(sizes):,} values all over it, as an image does and no mask.")
    return [masks_by_value(*layer) for layer in layers]


def placed_mask(mask: Mask, affine: np.ndarray, like: Scan) -> Mask | None:
    """A mask of the grid with this affine on ``like``'s, or None if it lies off that lattice or beyond its edge."""
    if not mask.count:
        return Mask.empty(len(like.shape))
    shift = np.eye(4)
    shift[:3, 3] = [span.start for span in mask.box]
    if (placement := place_on_lattice(Scan(mask.values[None], affine @ shift), like)) is None:
        return None
    placed = Mask.of(placement.array[0], placement.start)
    return placed if intersection(placed.box, whole(like.shape)) == placed.box else None


def _mismatch(mask: Scan, like: Scan) -> str:
    if mask.is_picture or sorted(mask.shape) != sorted(like.shape):
        return f"has the size {size_text(mask.shape)} and does not fit its image of {size_text(like.shape)}"
    centres = [scan.affine @ (*(np.array(scan.shape) - 1) / 2, 1) for scan in (mask, like)]
    distance = np.linalg.norm(centres[0] - centres[1])
    return f"has another origin, spacing or orientation than its image (their centres are {distance:.3g} mm apart)"
