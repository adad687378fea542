"""The settings that can be left at ``auto``, as the training cases decide them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from nibabel.orientations import io_orientation

from uqmed.data import Case, load_case
from uqmed.data.case import ClassList
from uqmed.data.classes import real_labels
from uqmed.data.structures import each_readable, label_kind, prediction_kind, spread
from uqmed.errors import InputError, listed
from uqmed.io.scan import Limits
from uqmed.structures import Structures
from uqmed.workflow.names import escaped

T = TypeVar("T")

_CASES = 20
_MOST_NAMED_CLASSES = 256
_FEWEST_SLICES_FOR_3D = 8


class Survey:
    """Each public property is a setting. ``given`` holds those that the user has fixed."""

    def __init__(
        self, cases: Sequence[Case], limits: Limits, given: Mapping[str, Any], structures: Callable[[], Structures]
    ) -> None:
        self._cases, self._limits, self._structures = spread(cases, _CASES), limits, structures
        vars(self).update({name: value for name, value in given.items() if hasattr(Survey, name) and value != "auto"})

    @cached_property
    def in_channels(self) -> int:
        if not all(case.has_image for case in self._cases):
            return 0
        counts = [shape[0] for shape, _ in self._images]
        return 3 if set(counts) == {1, 3} else int(np.median(counts))  # grey can stand in for colour

    @cached_property
    def spatial_dims(self) -> int:
        depths = [min(shape[1:]) if len(shape) == 4 else 1 for shape, _ in self._images]
        return 3 if np.median(depths) >= _FEWEST_SLICES_FOR_3D else 2

    @cached_property
    def pixdim(self) -> list[float] | None:
        """Along the right, front and top directions. Pictures have none."""
        spacings = [
            np.linalg.norm(affine[:3, :3], axis=0)[io_orientation(affine)[:, 0].argsort()]
            for shape, affine in self._images
            if len(shape) == 4
        ]
        return np.median(spacings, axis=0)[: self.spatial_dims].round(4).tolist() if spacings else None

    @cached_property
    def levels(self) -> int:
        """Of a U-Net: 3 up to about 180 voxels a side, after resampling, and one more for each doubling."""
        sides = [
            max(shape[1:] * np.linalg.norm(affine[:3, :3], axis=0)) / min(self.pixdim)
            if self.pixdim and len(shape) == 4
            else max(shape[1:])
            for shape, affine in self._images
        ]
        return int(np.clip(np.round(np.log2(np.median(sides) / 16)), 3, 5))

    @cached_property
    def task(self) -> str:
        if self._cases[0].class_list:
            raise InputError("The labels are classes, and this bundle needs files. Use a bundle for classification.")
        if (kind := label_kind(self._cases, self._limits)) is None:
            raise InputError(
                "The labels could be masks of many structures, or images to predict. "
                "Name the structures in a labels.json, or pass --task segmentation or --task regression."
            )
        return "segmentation" if kind == "mask" else "regression"

    @cached_property
    def method(self) -> str:
        return "bayescap" if self.task == "regression" else "as_stored"

    @cached_property
    def classes(self) -> int:
        return 2 if self.task == "regression" else len(self._structures()) + 1

    @cached_property
    def predictions(self) -> str:
        return "image" if self.task == "regression" else prediction_kind(self._cases, self._limits)[0]

    @cached_property
    def class_names(self) -> list[str]:
        names = real_labels(self._class_list.names) if self.multi_label else self._class_list.names
        if not 2 <= len(names) <= _MOST_NAMED_CLASSES:
            raise InputError(
                f"The data has {len(names):,} classes ({listed(names)}). Give labels with 2 to {_MOST_NAMED_CLASSES}."
            )
        return escaped(names)

    @cached_property
    def multi_label(self) -> bool:
        return self._class_list.multi_label

    @cached_property
    def image_side(self) -> int:
        """The images' own, within what a ResNet needs and a CPU can train on."""
        return int(np.clip(np.median([max(shape[1:]) for shape, _ in self._images]), 28, 64))

    @cached_property
    def eight_bit(self) -> bool:
        """Whether the values are a picture's, whose brightness means something, and not a scanner's."""

        def brightest(case: Case) -> float:
            scan = load_case(case, labels=None, limits=self._limits).image
            is_whole = scan.array.min() >= 0 and not (scan.array % 1).any()
            return scan.array.max() if is_whole and (scan.is_picture or not scan.has_spacing) else np.inf

        return bool(1 < max(self._each(brightest)) <= 255)

    @cached_property
    def _class_list(self) -> ClassList:
        if (found := self._cases[0].class_list) is None:
            raise InputError(
                "The labels are files, and a classifier needs classes. Give a MedMNIST file, a folder of pictures for "
                "each class, or a dataset.csv with classes in the column label."
            )
        return found

    @cached_property
    def _images(self) -> list[tuple[tuple[int, ...], np.ndarray]]:
        def geometry(case: Case) -> tuple[tuple[int, ...], np.ndarray]:
            scan = load_case(case, labels=None, limits=self._limits).image
            return scan.array.shape, scan.affine

        return self._each(geometry)

    def _each(self, look: Callable[[Case], T]) -> list[T]:
        return list(each_readable(self._cases, look))
