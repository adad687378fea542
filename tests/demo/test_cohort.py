from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import uqmed.demo
from uqmed.demo import write_cohort
from uqmed.errors import InputError


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    write_cohort(folder)
    return folder


@pytest.fixture(scope="module")
def table(cohort):
    return pd.read_csv(cohort / "labelled" / "dataset.csv")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def air_level(path):
    """The brightness of the air before and behind the head, relative to tissue."""
    values = nib.load(path).get_fdata()
    return values[12:52, [0, -1]].mean() / np.percentile(values, 90)


def test_the_embedded_sample_is_small_and_carries_its_notice():
    folder = Path(uqmed.demo.__file__).parent
    assert sum(path.stat().st_size for path in folder.iterdir() if path.is_file()) < 2_000_000
    assert "Copyright (C) 1993-2004 Louis Collins" in (folder / "COPYING").read_text()


def test_the_table_has_a_row_for_each_patient_and_both_sites_in_each_split(table):
    assert list(table) == ["case_id", "patient_id", "image", "label", "split", "site"]
    assert table.case_id[0] == "simulated-001" and table.patient_id.is_unique
    assert table.split.value_counts().to_dict() == {"train": 60, "val": 25, "calibration": 50, "test": 25}
    assert (table.groupby("split").site.nunique() == 2).all()


def test_each_pair_shares_a_ras_grid_and_each_patient_has_their_own_level(cohort, table):
    levels = set()
    for row in table.itertuples():
        t1, t2 = (nib.load(cohort / "labelled" / name) for name in (row.image, row.label))
        assert t1.shape == t2.shape == (64, 64, 1)
        assert np.array_equal(t1.affine, t2.affine) and nib.aff2axcodes(t1.affine) == ("R", "A", "S")
        levels.add(t1.affine[2, 3])
    assert len(levels) == len(table)


def test_fluid_is_bright_in_t2_and_dark_in_t1(cohort, table):
    for row in table[:10].itertuples():
        t1, t2 = (nib.load(cohort / "labelled" / name).get_fdata()[20:44, 18:46] for name in (row.image, row.label))
        assert np.corrcoef(t1.ravel(), t2.ravel())[0, 1] < -0.3


def test_noise_differs_by_patient_and_the_unusual_scans_lie_beyond_all_of_them(cohort, table):
    usual = [air_level(cohort / "labelled" / name) for name in table.image]
    beyond = {path.name: air_level(path) > 1.2 * max(usual) for path in (cohort / "new").iterdir()}

    assert max(usual) > 4 * min(usual)
    assert len(beyond) == 6
    assert sorted(name for name in beyond if beyond[name]) == [
        "simulated-unusual-ghosting.nii.gz",
        "simulated-unusual-noise.nii.gz",
    ]


def test_the_seed_decides_every_byte(tmp_path):
    for name, seed in [("first", 0), ("again", 0), ("other", 1)]:
        write_cohort(tmp_path / name, patients=8, seed=seed)
    first, again, other = (contents(tmp_path / name) for name in ["first", "again", "other"])

    assert first == again
    assert all(first[path] != other[path] for path in first if path.suffix == ".gz")


@pytest.mark.parametrize("patients", [8, 9, 21])
def test_a_small_cohort_has_two_patients_or_more_in_each_split(tmp_path, patients):
    write_cohort(tmp_path, patients=patients)

    counts = pd.read_csv(tmp_path / "labelled" / "dataset.csv").split.value_counts()
    assert (len(counts), counts.min() >= 2, counts.sum()) == (4, True, patients)


def test_too_few_patients_are_refused(tmp_path):
    with pytest.raises(InputError, match="8 or more, not 7"):
        write_cohort(tmp_path, patients=7)
