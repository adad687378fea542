"""``uqmed check``: what a data folder holds, and what is wrong with it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqmed.data import SPLITS, Case
from uqmed.data.inventory import Inventory, take_inventory
from uqmed.data.wording import counted, listed
from uqmed.io import Limits

_LABEL_KINDS = {
    "mask": "masks",
    "class": "classes",
    "image": "images, for regression",
    None: "none, so the folder serves only infer",
}
_SHAPES_SHOWN = 4


def check(folder: Path, limits: Limits = Limits()) -> int:
    """Print the findings, and return 1 if there is a problem among them, else 0."""
    inventory = take_inventory(folder, limits)
    doubts = [f"{listed(cases)}: {doubt}" for doubt, cases in inventory.doubts.items()]
    lines = [f"{name:<14}{text}" for name, text in _facts(inventory, folder.absolute())]
    for title, entries in (("Notes", inventory.notes), ("Doubts", doubts), ("Problems", inventory.problems)):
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
    if inventory.label_values:
        yield "Label values", _with_counts({f"{value:g}": n for value, n in sorted(inventory.label_values.items())})
    if inventory.empty_masks:
        yield "Empty masks", counted(inventory.empty_masks, "case")
    yield "Skipped files", _skipped(inventory, folder)
    yield "Duplicates", f"{counted(inventory.duplicates, 'image')} in several cases" if inventory.duplicates else "none"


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
