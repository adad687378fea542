"""The settings that can be left at ``auto``, as the training cases decide them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from nibabel.orientations import io_orientation

from uqmed import io
from uqmed.data import Case, load_case
from uqmed.data.case import ClassList
from uqmed.data.classes import real_labels
from uqmed.data.wording import listed
from uqmed.errors import InputError
from uqmed.io.labels import FOREGROUND_VALUES
from uqmed.io.outputs import is_array_file, read_output_scan
from uqmed.io.scan import Limits
from uqmed.workflow.names import escaped

T = TypeVar("T")

_CASES = 20
_MOST_CLASSES = 128
_MOST_NAMED_CLASSES = 256
_FEWEST_SLICES_FOR_3D = 8


def spread(cases: Sequence[Case], most: int) -> list[Case]:
    return [cases[index] for index in np.linspace(0, len(cases) - 1, min(len(cases), most)).round().astype(int)]


class Survey:
    """Each public property is a setting. ``given`` holds those that the user has fixed."""

    def __init__(self, cases: Sequence[Case], limits: Limits, given: Mapping[str, Any]) -> None:
        self._cases, self._limits = spread(cases, _CASES), limits
        vars(self).update({name: value for name, value in given.items() if hasattr(Survey, name) and value != "auto"})

    @cached_property
    def in_channels(self) -> int:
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
    def task(self) -> str:
        return "segmentation" if self._label_values else "regression"

    @cached_property
    def classes(self) -> int:
        if self.task == "regression":
            return 2
        if self.predictions == "probabilities" and self._stored[0] > 1:
            return self._stored[0]
        marked = {int(value) for value in self._label_values if value}
        return 2 if marked <= set(FOREGROUND_VALUES) else max(marked) + 1

    @cached_property
    def predictions(self) -> str:
        if self.task == "regression":
            return "image"
        return "labels" if self._stored[1] else "probabilities"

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

    @cached_property
    def _label_values(self) -> set[float]:
        """Empty where the labels are images, not masks."""
        if self._cases[0].class_list:
            raise InputError("The labels are classes, and this bundle needs files. Use a bundle for classification.")
        try:
            found = self._each(lambda case: io.mask_values(case.labels[0], self._limits)[: _MOST_CLASSES + 1])
        except InputError:
            return set()
        values = {value for some in found for value in some}
        return values if len(values) <= _MOST_CLASSES and all(value == int(value) for value in values) else set()

    @cached_property
    def _stored(self) -> tuple[int, bool]:
        """How many channels the stored predictions have, and whether they are label maps."""

        def look(case: Case) -> tuple[int, bool]:
            if case.prediction is None:
                raise InputError("No stored prediction is named. Add the column prediction to dataset.csv.")
            if not is_array_file(case.prediction):
                try:
                    if all(value == int(value) for value in io.mask_values(case.prediction, self._limits)):
                        return 1, True
                except InputError:
                    pass  # several channels, or a fault that the next reader names
            grid = load_case(case, labels=None, limits=self._limits).grid
            return len(read_output_scan(case.prediction, grid, self._limits).array), False

        channels, are_labels = zip(*self._each(look), strict=True)
        return max(channels), all(are_labels)

    def _each(self, look: Callable[[Case], T]) -> list[T]:
        """The training set goes on to name every unreadable case, so here one readable case is enough."""
        found, problem = [], None
        for case in self._cases:
            try:
                if case.problem:
                    raise InputError(case.problem)
                found.append(look(case))
            except InputError as error:
                problem = problem or InputError(f"Case {case.case_id}: {error}")
        if problem and not found:
            raise problem
        return found
