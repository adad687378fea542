from collections import Counter

import pytest

from uqmed.data import Case, Cohort, assign_splits
from uqmed.errors import InputError


def cohort(unsplit=0, **sizes):
    """Two cases a patient."""
    patients = [(f"{split}-{number}", split) for split, size in sizes.items() for number in range(size)]
    patients += [(f"p{number}", None) for number in range(unsplit)]
    return Cohort(tuple(Case(f"{name}{side}", name, (), split=split) for name, split in patients for side in "LR"), "")


def assigned(cohort, purpose="train", seed=0, saved=None):
    cases = assign_splits(cohort, purpose=purpose, seed=seed, saved=saved).cases
    pairs = {(case.patient_id, case.split) for case in cases}
    assert len(pairs) == len(dict(pairs)), "a patient is in two splits"
    return dict(pairs)


@pytest.mark.parametrize(
    ("given", "purpose", "expected"),
    [
        ({"unsplit": 100}, "train", {"train": 51, "val": 15, "calibration": 19, "test": 15}),
        ({"unsplit": 200}, "train", {"train": 110, "val": 30, "calibration": 30, "test": 30}),
        ({"unsplit": 40}, "train", {"train": 11, "val": 5, "calibration": 19, "test": 5}),
        ({"train": 60}, "train", {"train": 32, "val": 9, "calibration": 19}),
        ({"train": 5, "val": 24}, "train", {"train": 5, "val": 5, "calibration": 19}),
        ({"unsplit": 4}, "train", {"train": 1, "val": 1, "calibration": 1, "test": 1}),
        ({"unsplit": 40}, "adapt", {"val": 15, "calibration": 25}),
        ({"unsplit": 39}, "adapt", {"calibration": 39}),
        ({"train": 20, "test": 5}, "train", {"train": 14, "val": 3, "calibration": 3, "test": 5}),
        ({"train": 20, "calibration": 5}, "train", {"train": 17, "val": 3, "calibration": 5}),
        ({"train": 5, "val": 16}, "train", {"train": 5, "val": 6, "calibration": 10}),
        ({"val": 40, "test": 9}, "adapt", {"val": 15, "calibration": 25, "test": 9}),
        ({"test": 9}, "adapt", {"test": 9}),
    ],
)
def test_sizes_of_the_splits(given, purpose, expected):
    splits = assigned(cohort(**given), purpose)
    assert Counter(splits.values()) == expected
    assert all(split == "test" for patient, split in splits.items() if patient.startswith("test"))


def test_each_class_is_dealt_by_itself_and_calibration_gets_nineteen_of_a_rare_one():
    names = ["common"] * 400 + ["rare"] * 60 + ["rarest"] * 12
    cases = tuple(Case(str(number), str(number), (), classes=(name,)) for number, name in enumerate(names))
    split = assign_splits(Cohort(cases, ""), purpose="train", seed=0, saved=None)
    counts = {role: Counter(case.classes[0] for case in split.select(role)) for role in ("calibration", "test")}
    assert counts["calibration"] == pytest.approx({"common": 60, "rare": 19, "rarest": 4}, abs=1)
    assert counts["test"] == pytest.approx({"common": 60, "rare": 9, "rarest": 2}, abs=1)


def test_the_seed_decides_and_the_order_of_cases_does_not():
    forwards = cohort(30)
    assert assigned(forwards) == assigned(Cohort(forwards.cases[::-1], "")) != assigned(forwards, seed=1)


def test_a_saved_patient_never_moves(tmp_path):
    first = assigned(cohort(20), saved=tmp_path / "splits.json")
    assert first.items() < assigned(cohort(40), seed=1, saved=tmp_path / "splits.json").items()
    assert first == assigned(cohort(20), "adapt", saved=tmp_path / "splits.json")


def test_the_notes_say_what_was_chosen():
    notes = assign_splits(cohort(train=60, test=2), purpose="adapt", seed=0, saved=None).notes
    assert "not trained on those patients" in notes[1]
    assert notes[-1] == "Patients: 26 train, 9 val, 25 calibration, 2 test."


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"unsplit": 3}, "at least 4 patients"), ({"train": 2}, "at least 3"), ({"train": 9, "unsplit": 1}, "'p0'")],
)
def test_data_that_cannot_be_split_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        assigned(cohort(**given))


@pytest.mark.parametrize(("text", "cause"), [("{}", "not written by uqmed"), ('{"format_version": 2}', "Upgrade")])
def test_a_foreign_or_newer_record_is_refused(tmp_path, text, cause):
    (tmp_path / "splits.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        assigned(cohort(9), saved=tmp_path / "splits.json")
