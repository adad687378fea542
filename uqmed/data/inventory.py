"""What a data folder holds and what is wrong with it, found by reading every case."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from uqmed.data.case import SPLITS, Case, Cohort
from uqmed.data.classes import indicators
from uqmed.data.find import survey
from uqmed.data.load import LoadedCase, case_hash, load_case
from uqmed.data.predictions import COPIED_REFERENCES, are_all_copies, doubt_about_copies
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.data.search import Search
from uqmed.data.splits import patients_without_split
from uqmed.data.structures import find_structures, label_kind, prediction_kind, require_annotated, require_raters
from uqmed.errors import InputError, listed
from uqmed.io import Limits, Scan, doubts
from uqmed.io.formats import is_plain
from uqmed.io.masks import mask_files
from uqmed.io.outputs import read_output_scan, read_stored_masks, read_stored_probabilities
from uqmed.io.scan import first_file
from uqmed.progress import tracked
from uqmed.structures import Structures

_Labels = Literal["image", "mask", "class"]
_FEWEST_PATIENTS = 4  # one for each split
_UNCLEAR = "The labels could be masks of many structures, or images. Add a labels.json, or give a run its --task."


@dataclass
class Inventory:
    """The counters count cases. ``notes`` and ``problems`` hold pseudonyms in place of DICOM's identifiers."""

    cohort: Cohort
    label_kind: _Labels | None = None
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    spacings: Counter[tuple[float, ...]] = field(default_factory=Counter)
    structures: Structures | None = None
    predictions: str = ""  # what the stored ones are
    # For each case, each structure's voxels in the reference and in the prediction; None where it is unannotated.
    annotated: dict[Case, list[int | None]] = field(default_factory=dict)
    predicted: dict[Case, list[int]] = field(default_factory=dict)
    classes: Counter[str] = field(default_factory=Counter)
    empty_masks: int = 0
    perfect: list[Case] = field(default_factory=list)  # their predictions equal their references
    has_dicom: bool = False  # if so, the names of any folders and files may be those of patients
    duplicates: int = 0  # images that several cases have
    doubts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # to their cases
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def take_inventory(
    folder: Path,
    limits: Limits = Limits(),
    *,
    prediction_dir: Path | None = None,
    structures: Sequence[str] | None = None,
    lesions: Sequence[str] | None = None,
    contrast: Sequence[str] | None = None,
) -> Inventory:
    """Read all of ``folder`` as a run would, and gather every fault in place of raising the first."""
    choices: dict[str, Any] = {
        "prediction_dir": prediction_dir and prediction_dir.absolute(),
        "contrasts": contrast or (),
    }
    search = Search(folder.absolute(), True, limits, Pseudonyms(), takes_any_contrast=True, **choices)
    try:
        cohort, search = _survey_with_or_without_labels(search)
    except InputError as error:
        return Inventory(Cohort((), "none"), problems=[search.pseudonyms.scrub(str(error))])
    inventory = Inventory(cohort, notes=[*cohort.notes], problems=[*search.problems])
    sources = (source for case in cohort.cases for source in case.images + case.labels)
    is_all_plain = all(is_plain(path) or mask_files(path) for path in map(first_file, sources))
    inventory.has_dicom = not is_all_plain or search.holds_dicom(search.folder)
    search.pseudonyms.hide_folders_up_to(search.folder)
    inventory.problems += patients_without_split(cohort.cases)
    if search.labelled and 0 < len({case.patient_id for case in cohort.cases}) < _FEWEST_PATIENTS:
        inventory.notes.append(f"With under {_FEWEST_PATIENTS} patients, a run may have too few to fit a model.")
    by_content = defaultdict(list)
    doubts.logger.disabled = True  # its lines name files, which may name patients
    try:
        fault = ""
        try:
            _find_kinds(inventory, search, structures, lesions)
        except InputError as error:
            fault = str(error)
        for case in tracked(cohort.cases, "Reading"):
            if image := _read(case, inventory, limits):
                by_content[case_hash(case, image) if case.has_image else case.case_id].append(case)
    finally:
        doubts.logger.disabled = False
    if fault and fault.removeprefix("Case ") not in inventory.problems:
        inventory.problems.insert(0, fault)
    if len(counts := set(inventory.channels) - {0}) > 1 and counts != {1, 3}:  # grey can stand in for colour
        inventory.problems.append(f"The images have {listed(sorted(counts))} channels. Give all the same modalities.")
    if are_all_copies(len(inventory.perfect), len(inventory.predicted)):
        inventory.problems.append(COPIED_REFERENCES)
    else:
        drawn = sum(any(inventory.predicted[case]) for case in inventory.perfect)
        inventory.notes += doubt_about_copies(drawn, len(inventory.predicted))
    _note_unannotated(inventory)
    _judge_duplicates(by_content.values(), inventory)
    inventory.notes = [search.pseudonyms.scrub(note) for note in dict.fromkeys(inventory.notes)]
    inventory.problems = [search.pseudonyms.scrub(problem) for problem in dict.fromkeys(inventory.problems)]
    return inventory


def _survey_with_or_without_labels(search: Search) -> tuple[Cohort, Search]:
    with suppress(InputError):  # a fault that is not about labels comes up again below
        cohort = survey(search)
        if any(case.labels or case.class_list for case in cohort.cases):
            return cohort, search
    search = search.without_labels()
    return survey(search), search


def _find_kinds(
    inventory: Inventory, search: Search, judged: Sequence[str] | None, lesions: Sequence[str] | None
) -> None:
    cases, limits = inventory.cohort.cases, search.limits
    predicted = [case for case in cases if case.prediction]
    # Until the files have been opened, so that each is still read if that fails.
    inventory.structures, inventory.predictions = Structures.numbered(1), "labels" if predicted else ""
    if search.labelled and cases:
        inventory.label_kind = "class" if cases[0].class_list else "mask"
        if not cases[0].class_list:
            inventory.label_kind = label_kind(cases, limits)
            inventory.problems += [] if inventory.label_kind else [_UNCLEAR]
    if predicted and len(predicted) < len(cases):
        lacking = listed(case.case_id for case in cases if not case.prediction)
        inventory.problems.append(f"Some cases have no prediction ({lacking}). For stored_predictions, leave them out.")
    if inventory.label_kind == "image":
        inventory.structures, inventory.predictions = None, "images" if predicted else ""
    elif inventory.label_kind == "mask" or predicted:
        inventory.predictions = prediction_kind(predicted, limits)[0] if predicted else ""
        inventory.structures = find_structures(cases, limits).choosing(judged, lesions)
        require_raters(cases, limits)
        require_annotated(cases if search.labelled else (), inventory.structures, limits)


def _read_predictions(case: Case, loaded: LoadedCase, inventory: Inventory, limits: Limits) -> list[str]:
    """Gives the doubts about them."""
    if not case.prediction or not inventory.predictions:
        return []
    if inventory.structures is None:
        return [*doubts.doubts_about("prediction", read_output_scan(case.prediction, loaded.grid, limits))]
    how = loaded.grid, inventory.structures, case.prediction_naming or case.naming, limits
    stored = (read_stored_masks if inventory.predictions == "labels" else read_stored_probabilities)(
        case.prediction, *how
    )
    inventory.predicted[case] = [mask.count for mask in stored.masks]
    if loaded.annotation:
        pairs = zip(loaded.annotation.masks, stored.masks, strict=True)
        if not any(truth and truth.dice(mask) < 1 for truth, mask in pairs):
            inventory.perfect.append(case)
    folds = [doubt for path in case.folds for doubt in doubts.doubts_about("fold", read_stored_masks(path, *how))]
    return [*doubts.doubts_about("prediction", stored), *folds]


def _read(case: Case, inventory: Inventory, limits: Limits) -> Scan | None:
    """Count the case in, and return its image if that can be read."""
    if inventory.label_kind == "class":
        _count_classes(case, inventory)
    labels = {"mask": inventory.structures, "image": "image"}.get(inventory.label_kind or "")
    try:
        loaded = load_case(case, labels=labels, limits=limits)  # type: ignore[arg-type]
    except InputError as error:
        inventory.problems.append(f"{case.case_id}: {error}")
        try:
            loaded = load_case(case, labels=None, limits=limits)
        except InputError as image_error:
            if str(image_error) != str(error):
                inventory.problems.append(f"{case.case_id}: {image_error}")
            return None
    if annotation := loaded.annotation:
        inventory.annotated[case] = [mask.count if mask else None for mask in annotation.masks]
        inventory.empty_masks += not any(inventory.annotated[case])
    found = list(loaded.grid.doubts)
    try:
        found += _read_predictions(case, loaded, inventory, limits)
    except InputError as error:
        inventory.problems.append(f"{case.case_id}: {error}")
    grid = loaded.grid
    inventory.sizes[grid.shape] += 1
    inventory.channels[len(grid.array) * case.has_image] += 1
    if not grid.is_picture and grid.has_spacing:
        inventory.spacings[tuple(np.linalg.norm(grid.affine[:3, :3], axis=0).round(3).tolist())] += 1
    for doubt in found:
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


def _note_unannotated(inventory: Inventory) -> None:
    judged = inventory.structures.judged if inventory.structures else []
    bare = [case for case, voxels in inventory.annotated.items() if all(voxels[index] is None for index in judged)]
    if 0 < len(bare) < len(inventory.annotated):
        names = listed(case.case_id for case in bare)
        inventory.notes.append(f"The labels of {names} have none of the structures, so nothing is scored there.")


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
            inventory.notes.append(f"Duplicate: {names} are the same image, so calibration takes them for one patient.")
