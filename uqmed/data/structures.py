"""What a data set's label files and predictions hold, found by opening them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Literal, TypeVar

import numpy as np

from uqmed import io
from uqmed.data.case import Case
from uqmed.data.load import load_case
from uqmed.errors import InputError, listed
from uqmed.io.label_files import LabelFile, LabelImage
from uqmed.io.masks import open_raters
from uqmed.io.outputs import count_channels, is_array_file
from uqmed.io.scan import Limits
from uqmed.progress import tracked
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import union
from uqmed.structures.matching import WHITES, Segment, example_of_labels, match
from uqmed.structures.names import BACKGROUND, name_key

T = TypeVar("T")

_SAMPLED = 9
_SURELY_LABELS = 16  # values
# The share of a value's voxels whose neighbour has the same value.
_OF_MASKS, _OF_IMAGES = 0.6, 0.35


def spread(cases: Sequence[Case], most: int) -> list[Case]:
    return [cases[index] for index in np.linspace(0, len(cases) - 1, min(len(cases), most)).round().astype(int)]


def each_readable(cases: Iterable[Case], look: Callable[[Case], T]) -> Iterator[T]:
    """The stage that runs them names every unreadable case, so here one readable case is enough."""
    problem, has_found = None, False
    for case in cases:
        try:
            if case.problem:
                raise InputError(case.problem)
            yield look(case)
            has_found = True
        except InputError as error:
            problem = problem or InputError(f"Case {case.case_id}: {error}")
    if problem and not has_found:
        raise problem


def label_kind(cases: Sequence[Case], limits: Limits) -> Literal["mask", "image"] | None:
    """Whether the labels are masks or images to predict. None where that is unclear."""

    def look(case: Case) -> Literal["mask", "image"] | None:
        try:
            file = open_raters(case.labels[0], limits)[0]
        except InputError:
            load_case(case, labels="image", limits=limits)  # a file that is readable, yet no mask, is an image
            return "image"
        if file.is_named or len(file.segments) <= _SURELY_LABELS or not isinstance(file, LabelImage):
            return "mask"
        evenness = np.median([_evenness(mask) for mask in file.masks])
        return "mask" if evenness >= _OF_MASKS else "image" if evenness <= _OF_IMAGES else None

    if not (labelled := [case for case in cases if case.labels]) or any(case.naming for case in labelled):
        return "mask"
    votes = list(each_readable(spread(labelled, _SAMPLED), look))
    return next((kind for kind in ("mask", "image") if 3 * votes.count(kind) >= 2 * len(votes)), None)


def _evenness(mask: Mask) -> float:
    views = (np.moveaxis(mask.values, axis, 0) for axis in range(mask.values.ndim))
    return max(np.count_nonzero(view[1:] & view[:-1]) for view in views) / mask.count


def prediction_kind(cases: Sequence[Case], limits: Limits) -> tuple[Literal["labels", "probabilities"], int]:
    """Of a stored segmentation, with the number of channels that probabilities have."""

    def channels(case: Case) -> int:
        if case.prediction is None:
            raise InputError("No stored prediction is named. Pass --prediction_dir, or add the column prediction.")
        if not is_array_file(case.prediction):
            try:
                io.open_labels(case.prediction, limits)
            except InputError as error:  # several channels or fractions, or a fault
                with suppress(InputError):
                    return count_channels(case.prediction, limits)
                raise error
            return 0
        return count_channels(case.prediction, limits)

    counts = list(each_readable(spread(cases, _SAMPLED), channels))
    return ("probabilities", max(counts)) if 2 * counts.count(0) < len(counts) or max(counts) == 1 else ("labels", 0)


def naming_of(cases: Sequence[Case]) -> Structures | None:
    return next((naming for case in cases if (naming := case.prediction_naming or case.naming)), None)


def find_structures(cases: Sequence[Case], limits: Limits) -> Structures:
    """Those that the predictions can have, else the labels: by their names, else by their values in all splits."""
    naming, predicted = naming_of(cases), [case for case in cases if case.prediction]
    channels = prediction_kind(predicted, limits)[1] if predicted else 0

    def predictions(case: Case) -> list[LabelFile]:
        return [io.open_labels(path, limits) for path in case.predictions[:1]]

    def labels(case: Case) -> list[LabelFile]:
        return [file for source in case.labels for file in open_raters(source, limits)]

    is_named = bool(predicted) and not channels and next(each_readable(predicted, predictions))[0].is_named
    if naming and not is_named:
        return naming
    segments = [] if channels else _segments(predicted, predictions)
    if not is_named:
        references = _segments([case for case in cases if case.labels], labels)
        if predicted:
            _require_names(references, segments, channels)
        segments += [one for one in references if not (predicted and one.names)]
    if named := [segment for segment in segments if segment.names and name_key(segment.names[0]) != BACKGROUND]:
        return _by_names(named, naming)
    values = sorted({segment.value for segment in segments if segment.value})
    if channels > 1 and len(values) not in (channels, channels - 1):
        return Structures.numbered(channels - 1)
    is_binary = not {*values} - {1, *WHITES}
    return Structures.numbered(1) if is_binary else Structures.of(None, [[value] for value in values])


def _require_names(references: Sequence[Segment], predictions: Sequence[Segment], channels: int) -> None:
    """Only a single name beside a single value can be paired without being told."""
    names = [*{name_key(segment.names[0]): segment.names[0] for segment in references if segment.names}.values()]
    values = sorted({segment.value for segment in predictions if segment.value}) or [*range(1, max(channels, 2))]
    if len(names) > 1 or (names and len({*values} - {*WHITES}) > 1):
        raise InputError(
            f"The references name their structures ({listed(names)}), while the predictions hold numbers "
            f"({listed(values)}). Say which is which in a labels.json beside the data, in this form: "
            + example_of_labels(values, names)
        )


def _segments(cases: Sequence[Case], files: Callable[[Case], list[LabelFile]]) -> list[Segment]:
    found = each_readable(tracked(cases, "Looking for the structures"), files)
    return list(dict.fromkeys(segment for some in found for file in some for segment in file.segments))


def _by_names(segments: Sequence[Segment], naming: Structures | None) -> Structures:
    if naming:  # which then selects
        places = {naming.find(*segment.names) for segment in segments}
        kept = tuple(member for index, member in enumerate(naming.members) if index in places)
        return naming.model_copy(update={"members": kept}) if kept else naming
    firsts = {name_key(segment.names[0]): segment for segment in reversed(segments)}
    values = {(name_key(segment.names[0]), segment.value) for segment in segments}
    if has_one_value_each := len(values) == len(firsts) == len({value for _, value in values} - {None}):
        ordered = sorted(firsts.values(), key=lambda segment: segment.value or 0)
    else:
        ordered = [firsts[key] for key in sorted(firsts, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key))]
    regions = [
        [segment.value or 0 if has_one_value_each else number] for number, segment in enumerate(ordered, start=1)
    ]
    return Structures.of([segment.names[0] for segment in ordered], regions).model_copy(update={"has_values": False})


def require_annotated(cases: Sequence[Case], wanted: Structures, limits: Limits) -> None:
    """Refuse references that all go by other names, as nothing would be scored."""
    names: list[str] = []
    for case in (case for case in cases if case.labels and not case.problem):
        try:
            file = open_raters(case.labels[0], limits)[0]
            found = match(case.case_id, file.segments, wanted, case.naming).segments
        except InputError:  # the stage that runs the case names it
            return
        if not file.is_named or any(found[index] or wanted[index].is_lesion for index in wanted.judged):
            return
        names += (segment.names[0] for segment in file.segments)
    if names:
        raise InputError(
            f"The references have {listed(dict.fromkeys(names))}, and none of the structures "
            f"({listed(wanted[index].name for index in wanted.judged)}). Give their names as aliases in labels.json."
        )


def require_raters(cases: Sequence[Case], limits: Limits) -> None:
    """Refuse several label columns that share no voxel in any case, as those of different structures would."""
    compared = 0
    for case in (case for case in cases if len(case.labels) > 1):
        with suppress(InputError):
            grid = load_case(case, labels=None, limits=limits).grid
            files = [io.open_labels(source, limits) for source in case.labels]
            masks = [
                union([Mask.empty(len(grid.shape)), *file.draw(range(len(file.segments)), grid)]) for file in files
            ]
            if any(first.shared(second) for first, second in combinations(masks, 2)):
                return
            compared += sum(bool(mask.count) for mask in masks) > 1
    if compared:
        names = listed(getattr(source, "name", "") for source in next(c for c in cases if len(c.labels) > 1).labels)
        raise InputError(
            f"The columns label_1, label_2, … are raters, but these ({names}) share no voxel in any case, so they are "
            "probably structures. Give their folder, with a file named after each structure, in one column label."
        )
