"""``uqmed check``: what a data folder holds, and what is wrong with it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqmed.data import SPLITS, Case
from uqmed.data.inventory import Inventory, take_inventory
from uqmed.errors import counted, listed
from uqmed.io.scan import Limits, Note

_LABEL_KINDS = {
    "mask": "masks",
    "class": "classes",
    "image": "images, for regression",
    None: "none, so the folder serves only infer",
}
_SHAPES_SHOWN, _PATIENTS_SHOWN = 4, 60


def check(folder: Path, limits: Limits = Limits(), **choices: Any) -> int:
    """Print the findings, and return 1 if there is a problem among them, else 0."""
    inventory = take_inventory(folder, limits, **choices)
    notes, doubts = [*inventory.notes], list[str]()
    for doubt, cases in inventory.doubts.items():
        (notes if isinstance(doubt, Note) else doubts).append(f"{listed(cases)}: {doubt}")
    lines = [f"{name:<14}{text}" for name, text in _facts(inventory, folder.absolute())]
    lines += _structure_table(inventory)
    for title, entries in (("Notes", notes), ("Doubts", doubts), ("Problems", inventory.problems)):
        lines += ["", title, *(f"- {entry}" for entry in entries)] if entries else []
    verdict = counted(len(inventory.problems), "problem") if inventory.problems else "No problems"
    print("\n".join(map(_printable, [*lines, "", f"{verdict} found."])).strip())
    return 1 if inventory.problems else 0


def _facts(inventory: Inventory, folder: Path) -> Iterator[tuple[str, str]]:
    cases = inventory.cohort.cases
    if not cases:
        return
    patients = dict.fromkeys(case.patient_id for case in cases)
    yield "Layout", inventory.cohort.layout
    yield "Cases", f"{len(cases):,} ({listed(case.case_id for case in cases)})"
    yield "Patients", f"{len(patients):,} ({listed(patients)})"
    for number, text in enumerate(_splits(cases)):
        yield "" if number else "Splits", text
    if sites := Counter(case.site for case in cases if case.site):
        yield "Sites", _with_counts(sites)
    if inventory.sizes:
        yield "Sizes", _shapes(inventory.sizes)
        yield "Channels", _with_counts(inventory.channels)
    if inventory.spacings:
        yield "Spacings (mm)", _shapes(inventory.spacings)
    several = cases[0].class_list and cases[0].class_list.multi_label and inventory.label_kind
    yield "Labels", _LABEL_KINDS[inventory.label_kind] + (", of which a case can have several" if several else "")
    if inventory.classes:
        yield "Label values", _with_counts(inventory.classes)
    if inventory.predictions:
        folds = max(len(case.folds) for case in cases)
        yield "Predictions", inventory.predictions + (f", with {counted(folds, 'fold')}" if folds else "")
    if inventory.empty_masks:
        yield "Empty masks", counted(inventory.empty_masks, "case")
    yield "Skipped files", _skipped(inventory, folder)
    yield "Duplicates", f"{counted(inventory.duplicates, 'image')} in several cases" if inventory.duplicates else "none"


def _structure_table(inventory: Inventory) -> list[str]:
    """A line for each structure, with a mark for each patient."""
    cases = list(inventory.annotated or inventory.predicted)
    if inventory.structures is None or not cases:
        return []
    patients: dict[str, list[Case]] = {}
    for case in cases:
        patients.setdefault(case.patient_id, []).append(case)

    def mark(own: list[Case], index: int) -> str:
        voxels = [inventory.annotated[case][index] for case in own if case in inventory.annotated]
        is_predicted = any(inventory.predicted[case][index] for case in own if case in inventory.predicted)
        if not voxels:
            return "#" if is_predicted else "."
        if any(voxels):
            return "#" if is_predicted or not inventory.predicted else "m"
        return "?" if set(voxels) == {None} else "f" if is_predicted else "."

    width = min(max(len("Structure"), *map(len, inventory.structures.names)), 30)
    shown = f"The first {_PATIENTS_SHOWN} patients" if len(patients) > _PATIENTS_SHOWN else "Each patient"
    lines = ["", f"{'Structure':<{width}}  {'Values':<7}{'Has it':>7}{'Unannotated':>13}  {shown}"]
    for index in inventory.structures.judged:
        member, marks = inventory.structures[index], "".join(mark(own, index) for own in patients.values())
        values = ",".join(map(str, member.values)) if inventory.structures.has_values else ""
        has, unknown = marks.count("#") + marks.count("m"), marks.count("?")
        lines.append(f"{member.name:<{width}}  {values:<7}{has:>7,}{unknown:>13,}  {marks[:_PATIENTS_SHOWN]}")
    against = "   m missed by the prediction   f only in the prediction" * bool(
        inventory.annotated and inventory.predicted
    )
    return [*lines, f"# present   . absent   ? unannotated{against}"]


def _splits(cases: Sequence[Case]) -> list[str]:
    members = {split: [case.patient_id for case in cases if case.split == split] for split in SPLITS}
    return [
        f"{split}: {counted(len(patients), 'case')} of {counted(len(set(patients)), 'patient')}"
        for split, patients in members.items()
        if patients
    ] or ["none given; a stage that needs them makes them by patient"]


def _with_counts(counts: Mapping[Any, int]) -> str:
    return listed((f"{name} ({counted(count, 'case')})" for name, count in counts.items()), most=20)


def _shapes(counts: Counter[tuple[Any, ...]]) -> str:
    def text(lengths: Any) -> str:
        return "×".join(f"{length:g}" for length in lengths)

    if len(counts) <= _SHAPES_SHOWN:
        return _with_counts({text(shape): count for shape, count in counts.most_common()})
    by_axes = ([shape for shape in counts if len(shape) == axes] for axes in (2, 3))
    ranges = (f"{text(np.min(shapes, axis=0))} to {text(np.max(shapes, axis=0))}" for shapes in by_axes if shapes)
    return f"{' and '.join(ranges)} ({len(counts):,} different)"


def _skipped(inventory: Inventory, folder: Path) -> str:
    paths = inventory.cohort.skipped
    if not paths:
        return "none"
    if not inventory.has_dicom:
        names = (path.relative_to(folder) if path.is_relative_to(folder) else path for path in paths)
        return f"{len(paths):,} ({listed(names, most=20)})"
    endings = Counter(
        path.suffix.lower() if re.fullmatch(r"\.[A-Za-z]{1,3}", path.suffix) else "other" for path in paths
    )
    kinds = listed((f"{count:,} {ending}" for ending, count in endings.most_common()), most=20)
    return f"{len(paths):,} ({kinds}; unnamed, since paths beside DICOM can name patients)"


def _printable(line: str) -> str:
    """Control characters in a file's name or a table's cell would act on the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
