"""Dividing patients among train, val, calibration and test."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from uqmed.data.case import SPLITS, Case, Cohort
from uqmed.data.split_sizes import Purpose, carving, sizes_without_split
from uqmed.data.text_files import read_record
from uqmed.data.wording import counted, listed
from uqmed.errors import InputError
from uqmed.files import whole_file

_Split = Literal["train", "val", "calibration", "test"]


class _Record(BaseModel):
    format_version: int = 1
    # Patient to split, under the split that the data gave the patient, or under "none".
    splits: dict[str, dict[str, _Split]] = {}


def assign_splits(cohort: Cohort, *, purpose: Purpose, seed: int, saved: Path | None) -> Cohort:
    """Give every case a split, by patient, and say in ``notes`` what was chosen.

    Choices are added to the file ``saved``, and a patient who stands there is never moved.
    """
    cases = with_blank_splits_filled(cohort.cases)
    if problems := patients_in_two_splits(cases) + patients_without_split(cases):
        raise InputError("\n".join(problems[:5]))
    record = read_record(_Record, saved)
    earlier = {patient: split for section in record.splits.values() for patient, split in section.items()}
    given = {case.patient_id: case.split for case in cases if case.split}

    if given:
        source, sizes, notes = carving(Counter(given.values()), purpose)
        patients = {patient for patient, split in given.items() if split == source}
        if moved := sorted(name for name in given.keys() - patients if earlier.get(name, given[name]) != given[name]):
            notes.append(
                f"The data's own split is followed, although {saved} has another for {listed(moved)}. "
                "Results of models from the earlier split do not hold for these patients."
            )
    else:
        source, patients = "none", {case.patient_id for case in cases}
        sizes, notes = {}, []
    known: dict[str, str] = {patient: earlier[patient] for patient in patients & earlier.keys()}
    if given:
        known = {patient: split for patient, split in known.items() if split in sizes}
    new = patients - known.keys()
    if new and not given:
        sizes, notes = sizes_without_split(len(new), Counter(known.values()), purpose)
    chosen = known | _deal(new, sizes, Counter(known.values()), seed)

    if known:
        notes = [*(notes if new else []), f"The split saved in {saved} is kept for {counted(len(known), 'patient')}."]
    if new and saved is not None:
        section = record.splits.get(source, {}) | {patient: chosen[patient] for patient in sorted(new)}
        content = _Record.model_validate({"splits": record.splits | {source: section}})
        with whole_file(saved) as partial:
            partial.write_text(content.model_dump_json(indent=1), encoding="utf-8")
    splits = given | chosen
    counts = Counter(splits.values())
    notes.append(f"Patients: {', '.join(f'{counts[split]:,} {split}' for split in SPLITS if counts[split])}.")
    cases = tuple(replace(case, split=splits[case.patient_id]) for case in cases)
    return replace(cohort, cases=cases, notes=(*cohort.notes, *notes))


def patients_in_two_splits(cases: Iterable[Case]) -> list[str]:
    splits = defaultdict(set)
    for case in cases:
        if case.split:
            splits[case.patient_id].add(case.split)
    return [
        f"Patient {patient!r} is in {' and '.join(sorted(names, key=SPLITS.index))}. "
        "Put all of a patient's cases in one split."
        for patient, names in splits.items()
        if len(names) > 1
    ]


def patients_without_split(cases: Sequence[Case]) -> list[str]:
    blank = sorted({case.patient_id for case in cases if not case.split})
    if not blank or not any(case.split for case in cases):
        return []
    return [f"The split is empty for patient {listed(map(repr, blank))}. Fill it in, or remove the column."]


def with_blank_splits_filled(cases: Sequence[Case]) -> tuple[Case, ...]:
    splits = {case.patient_id: case.split for case in cases if case.split}
    return tuple(
        replace(case, split=splits[case.patient_id]) if not case.split and case.patient_id in splits else case
        for case in cases
    )


def _deal(patients: set[str], sizes: dict[str, int], filled: Counter[str], seed: int) -> dict[str, str]:
    """Hand each patient to the split that is furthest from its size."""
    # A hash, unlike a shuffle, gives the same order in every version of Python and NumPy.
    order = sorted(patients, key=lambda patient: hashlib.sha256(f"{seed} {patient!a}".encode()).digest())
    dealt = {}
    for patient in order:
        dealt[patient] = min(sizes, key=lambda split: filled[split] / sizes[split])
        filled[dealt[patient]] += 1
    return dealt
