"""Reading and writing go on beside the network, and their errors mean what they always do."""

import errno
from threading import Event

import numpy as np
import pytest

from tests.cohorts import save, table
from uqmed import io
from uqmed.datasets import CaseReader
from uqmed.engines import evaluator

PATIENCE = 60  # seconds, which pass only if a test fails


@pytest.fixture
def infer(run, mri_run, tmp_path):
    for name in "abc":
        save(tmp_path / f"in/{name}.nii", np.random.default_rng(ord(name)).random((12, 12, 2), np.float32))
    return lambda: run("mri_t1_t2_bayescap", "infer", tmp_path / "in", tmp_path / "out", ckpt_dir=mri_run)


@pytest.fixture
def before(monkeypatch):
    """Has a function of the case's id called before each read, prediction or write."""
    steps = {
        "read": (CaseReader, "sample", lambda reader, case: case.case_id),
        "predict": (evaluator, "observe", lambda model, sample: sample.case_id),
        "write": (io, "write_map", lambda stem, *_: stem.parent.name),
    }

    def patch(step, action):
        owner, name, case_of = steps[step]
        original = getattr(owner, name)

        def patched(*arguments, **options):
            action(case_of(*arguments))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, patched)

    return patch


def test_one_case_is_read_and_another_written_while_a_third_is_predicted(infer, before):
    predicting, reading, writing, met = Event(), Event(), Event(), []

    def meet(wanted, own, *others):
        def action(case):
            if case == wanted:
                own.set()
                met.extend(other.wait(PATIENCE) for other in others)

        return action

    before("write", meet("a", writing, predicting))
    before("predict", meet("b", predicting, reading, writing))
    before("read", meet("c", reading, predicting))
    assert (table(infer())["status"] == "ok").all()
    assert met and all(met)


def test_large_volumes_are_taken_one_after_the_other(infer, before, monkeypatch):
    monkeypatch.setattr("uqmed.datasets.cases.LARGE", 100)
    seen = []
    for step in ("read", "predict", "write"):
        before(step, seen.append)
    infer()
    assert seen == sorted(seen)


def failing(wanted, error):
    def action(case):
        if case == wanted:
            raise error

    return action


@pytest.mark.parametrize("case", "bc")
def test_a_map_that_cannot_be_written_makes_only_its_case_an_error(infer, before, tmp_path, case):
    before("write", failing(case, MemoryError()))
    with pytest.raises(SystemExit, match="1 case could not be processed"):
        infer()
    rows = table(tmp_path / "out")
    assert rows.loc[rows["status"] == "error", "case_id"].tolist() == [case]
    assert {path.name for path in (tmp_path / "out/cases").iterdir()} == set("abc") - {case}


def test_a_full_disk_stops_the_job(infer, tmp_path, monkeypatch):
    def fill_up(image, stream):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("nibabel.Nifti1Image.to_stream", fill_up)
    with pytest.raises(SystemExit, match="No space left"):
        infer()
    assert not (tmp_path / "out/cases.csv").exists()
    assert not list((tmp_path / "out/cases").glob("*/*"))
