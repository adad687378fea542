"""What a data folder holds and what is wrong with it, found by reading every case."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from uqmed.data.case import SPLITS, Case, Cohort
from uqmed.data.classes import indicators
from uqmed.data.find import survey
from uqmed.data.load import load_case
from uqmed.data.names import is_plain
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.data.search import Search
from uqmed.data.splits import patients_without_split
from uqmed.data.wording import listed
from uqmed.errors import InputError
from uqmed.io import Limits, Scan, content_hash, doubts, mask_values
from uqmed.io.labels import FOREGROUND_VALUES
from uqmed.io.scan import first_file
from uqmed.progress import tracked

_Labels = Literal["image", "mask", "class"]

_MOST_CLASSES = 64  # a label file with more values is taken for an image, unless its data set declares them
_LABELS_SAMPLED = 9


@dataclass
class Inventory:
    """The counters count cases. ``notes`` and ``problems`` hold pseudonyms in place of DICOM's identifiers."""

    cohort: Cohort
    label_kind: _Labels | None = None
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    spacings: Counter[tuple[float, ...]] = field(default_factory=Counter)
    label_values: Counter[float] = field(default_factory=Counter)
    classes: Counter[str] = field(default_factory=Counter)
    empty_masks: int = 0
    has_dicom: bool = False  # if so, the names of any folders and files may be those of patients
    duplicates: int = 0  # images that several cases have
    doubts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # to their cases
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def take_inventory(folder: Path, limits: Limits = Limits()) -> Inventory:
    """Read all of ``folder``, and gather every fault in place of raising the first."""
    search = Search(folder.absolute(), True, limits, Pseudonyms())
    try:
        cohort, search = _survey_with_or_without_labels(search)
    except InputError as error:
        return Inventory(Cohort((), "none"), problems=[search.pseudonyms.scrub(str(error))])
    inventory = Inventory(cohort, notes=[*cohort.notes], problems=[*search.problems])
    sources = (source for case in cohort.cases for source in case.images + case.labels)
    is_all_plain = all(is_plain(first_file(source)) for source in sources)
    inventory.has_dicom = not is_all_plain or search.holds_dicom(search.folder)
    search.pseudonyms.hide_folders_up_to(search.folder)
    inventory.problems += patients_without_split(cohort.cases)
    by_content = defaultdict(list)
    doubts.logger.disabled = True  # its lines name files, which may name patients
    try:
        inventory.label_kind = labels = _label_kind(cohort.cases, limits) if search.labelled else None
        for case in tracked(cohort.cases, "Reading"):
            if image := _read(case, labels, inventory, limits):
                by_content[content_hash(image)].append(case)
    finally:
        doubts.logger.disabled = False
    _judge_duplicates(by_content.values(), inventory)
    inventory.notes = [search.pseudonyms.scrub(note) for note in dict.fromkeys(inventory.notes)]
    inventory.problems = [search.pseudonyms.scrub(problem) for problem in inventory.problems]
    return inventory


def _survey_with_or_without_labels(search: Search) -> tuple[Cohort, Search]:
    with suppress(InputError):  # a fault that is not about labels comes up again below
        cohort = survey(search)
        if any(case.labels or case.class_list for case in cohort.cases):
            return cohort, search
    search = search.without_labels()
    return survey(search), search


def _label_kind(cases: Sequence[Case], limits: Limits) -> _Labels:
    """Only a bundle knows whether labels are masks or images to predict. Here a few of them vote."""
    if cases[0].class_list:
        return "class"
    labelled = [case for case in cases if case.labels and not case.problem]
    if any(case.label_values for case in labelled):
        return "mask"
    looks_like_mask = []
    for case in labelled[:: max(1, len(labelled) // _LABELS_SAMPLED)]:
        try:
            values = np.array(mask_values(case.labels[0], limits))
            looks_like_mask.append(len(values) <= _MOST_CLASSES and np.allclose(values, values.round(), atol=0.01))
        except InputError:
            with suppress(InputError):  # a file that is readable, yet no mask, is an image
                load_case(case, labels="image", limits=limits)
                looks_like_mask.append(False)
    return "mask" if 2 * sum(looks_like_mask) >= len(looks_like_mask) else "image"


def _read(case: Case, labels: _Labels | None, inventory: Inventory, limits: Limits) -> Scan | None:
    """Count the case in, and return its image if that can be read."""
    if labels == "class":
        _count_classes(case, inventory)
        labels = None
    try:
        masks = case.labels if labels == "mask" and not case.problem else ()
        values = {value for source in masks for value in mask_values(source, limits)}
        is_binary = any(values <= {0, white} for white in FOREGROUND_VALUES)
        classes = 2 if is_binary and len(case.label_values or ()) <= 2 else 256
        loaded = load_case(case, labels=labels, classes=classes, limits=limits)
    except InputError as error:
        inventory.problems.append(f"{case.case_id}: {error}")
        try:
            loaded = load_case(case, labels=None, limits=limits)
        except InputError as image_error:
            if str(image_error) != str(error):
                inventory.problems.append(f"{case.case_id}: {image_error}")
            return None
    if loaded.label is not None and labels == "mask":
        inventory.label_values.update(values)
        inventory.empty_masks += not loaded.label.any()
    grid = loaded.grid
    inventory.sizes[grid.shape] += 1
    inventory.channels[len(grid.array)] += 1
    if not grid.is_picture and grid.has_spacing:
        inventory.spacings[tuple(np.linalg.norm(grid.affine[:3, :3], axis=0).round(3).tolist())] += 1
    for doubt in grid.doubts:
        inventory.doubts[doubt].append(case.case_id)
    return loaded.image


def _count_classes(case: Case, inventory: Inventory) -> None:
    if case.problem or case.class_list is None:
        return
    try:
        found = indicators(case, case.class_list)
    except InputError:
        inventory.problems.append(
            f"{case.case_id}: The class {listed(map(repr, case.classes or ()))} stands in the split test alone, so no "
            "network can learn it. Check its spelling."
        )
    else:
        inventory.classes.update(dict(zip(case.class_list.names, found.tolist(), strict=True)))


def _judge_duplicates(alike: Iterable[list[Case]], inventory: Inventory) -> None:
    for cases in (cases for cases in alike if len(cases) > 1):
        inventory.duplicates += 1
        cases.sort(key=lambda case: SPLITS.index(case.split) if case.split else 0)
        names = listed(f"{case.case_id} ({case.split})" if case.split else case.case_id for case in cases)
        if len({case.split for case in cases} - {None}) > 1:
            inventory.problems.append(
                f"Duplicate across splits: {names} are the same image, which flatters the results. Keep one."
            )
        elif len({case.patient_id for case in cases}) > 1:
            inventory.notes.append(f"Duplicate: {names} are the same image, yet count as different patients.")
