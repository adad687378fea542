"""Dividing patients among train, val, calibration and test."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from uqmed.data.case import SPLITS, Case, Cohort
from uqmed.data.split_sizes import ENOUGH_TO_ACCEPT, Purpose, carving, sizes_without_split
from uqmed.errors import InputError, counted, listed
from uqmed.stored import StoredFile


class _SavedSplits(StoredFile):
    indent = 1
    # Patient to split, under the split that the data gave the patient, or under "none".
    splits: dict[str, dict[str, Literal["train", "val", "calibration", "test"]]] = Field(default_factory=dict)


def assign_splits(cohort: Cohort, *, purpose: Purpose, seed: int, saved: Path | None) -> Cohort:
    """Give every case a split, by patient, and say in ``notes`` what was chosen.

    Choices are added to the file ``saved``, and a patient who stands there is never moved.
    """
    cases = with_blank_splits_filled(cohort.cases)
    if problems := patients_in_two_splits(cases) + patients_without_split(cases):
        raise InputError("\n".join(problems[:5]))
    record = _SavedSplits.read(saved) if saved and saved.exists() else _SavedSplits()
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
    chosen = known | _deal_by_class(cases, new, sizes, known, seed)

    if known:
        notes = [*(notes if new else []), f"The split saved in {saved} is kept for {counted(len(known), 'patient')}."]
    if new and saved is not None:
        section = record.splits.get(source, {}) | {patient: chosen[patient] for patient in sorted(new)}
        _SavedSplits.model_validate({"splits": record.splits | {source: section}}).write(saved)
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


def _deal_by_class(
    cases: Sequence[Case], new: set[str], sizes: Mapping[str, int], known: Mapping[str, str], seed: int
) -> dict[str, str]:
    """Each split gets its share of each class. Calibration gets enough of a rare one, up to a third of its patients."""
    classes: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        if case.patient_id in new or case.patient_id in known:
            classes[case.patient_id] |= set(case.classes or ())
    counts = Counter(name for names in classes.values() for name in names)
    strata = defaultdict(set)
    for patient, names in classes.items():
        strata[min(((counts[name], name) for name in names), default=(0, ""))].add(patient)
    dealt: dict[str, str] = {}
    filled, wanted = Counter[str](), dict.fromkeys(sizes, 0.0)
    for (_, name), patients in sorted(strata.items()) if new else ():
        shares = {split: size * len(patients) / len(classes) for split, size in sizes.items()}
        if name and "calibration" in shares:
            shares["calibration"] = max(shares["calibration"], min(ENOUGH_TO_ACCEPT, len(patients) / 3))
            largest = max(
                (split for split in sizes if split != "calibration"), key=sizes.__getitem__, default="calibration"
            )
            shares[largest] -= max(sum(shares.values()) - len(patients), 0)
        wanted = {split: wanted[split] + shares[split] for split in sizes}
        filled.update(known[patient] for patient in patients - new)
        dealt |= deal(patients & new, wanted if counts else sizes, filled, seed)
    return dealt


def deal(patients: Iterable[str], sizes: Mapping[str, float], filled: Counter[str], seed: int) -> dict[str, str]:
    """Hand each patient to the split that is furthest from its size, and count them in ``filled``."""
    # A hash, unlike a shuffle, gives the same order in every version of Python and NumPy.
    order = sorted(patients, key=lambda patient: hashlib.sha256(f"{seed} {patient!a}".encode()).digest())
    dealt = {}
    for patient in order:
        dealt[patient] = min(sizes, key=lambda split: filled[split] / sizes[split])
        filled[dealt[patient]] += 1
    return dealt
