import shutil
from unittest.mock import patch

import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.metrics import average_precision_score

from tests.cohorts import metrics, table, write_pictures
from uqmed.cli import main
from uqmed.comparison.scoring import Scores
from uqmed.comparison.table import like_for_like, medians
from uqmed.inferers import EnsembleInferer
from uqmed.workflow.stages import run_stages

pytestmark = pytest.mark.usefixtures("without_figures")

SMALL = ["--max_epochs", "2", "--filters", "[4,8]", "--image_size", "[16,16]", "--batch_size", "2", "--sigma", "0.1"]
METHODS = ["--methods", "plain", "vvl_last_frozen"]
SHIFT = ["--corruptions", "gaussian_noise,saturation", "--severities", "5", "--seeds", "2"]


@pytest.fixture(scope="module", autouse=True)
def _a_quick_autoencoder():
    """What it finds is tested in ``test_plan.py``."""
    with patch("uqmed.comparison.autoencoder._STEPS", 5):
        yield


@pytest.fixture(scope="module")
def compare(run, tmp_path_factory):
    data = write_pictures(tmp_path_factory.mktemp("data"), (16, 16))

    def compare(output, *options, status=0):
        places = ["--dataset_dir", str(data), "--output_dir", str(output), "--tracking_uri", run.store]
        command = ["compare", "isic_lesion_vvl", *places, "--device", "cpu", *SMALL, *options]
        if status:
            with pytest.raises(SystemExit, match=status):
                main(command)
        else:
            assert main(command) == 0
        return pd.read_csv(output / "comparison.csv")

    compare.data = data
    return compare


@pytest.fixture(scope="module")
def finished(compare, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    return folder, compare(folder, *METHODS, *SHIFT, "--experiment", "compared")


@pytest.fixture
def stages(monkeypatch):
    seen = []
    monkeypatch.setattr("uqmed.comparison.trials.run_stages", lambda job: seen.append(job.stages[0]) or run_stages(job))
    return seen


def test_there_is_a_row_for_each_method_seed_and_condition(finished):
    folder, rows = finished
    assert list(rows.columns[:4]) == ["method", "seed", "corruption", "severity"]
    assert rows.groupby("seed")["corruption"].agg(list).to_dict() == {
        0: ["none", "gaussian_noise"] * 2,
        1: ["none"] * 2,
    }
    assert rows[["nll", "unscaled_nll", "loss_outer", "fit_seconds", "predict_seconds"]].notna().all(axis=None)
    assert rows.groupby("method")["added_parameters"].max().gt(0).to_dict() == {"plain": False, "vvl_last_frozen": True}
    assert rows["nll"].nunique() == len(rows) and rows["shift_flagged_autoencoder"].between(0, 1).all()
    page = (folder / "comparison.html").read_text()
    assert "Left out: Saturation" in page and page.count("data:image/png") == 2 and "://" not in page


def test_a_row_says_what_evaluate_says_of_that_run(finished, compare, run, tmp_path):
    folder, rows = finished
    row = rows.iloc[0]
    run("isic_lesion_vvl", "evaluate", compare.data, tmp_path, ckpt_dir=folder / row["folder"])
    found, cases = metrics(tmp_path), table(tmp_path)
    names = {"dice": "dice", "nll": "nll", "unscaled_nll": "plain_nll", "brier": "brier", "loss_outer": "loss_outer"}
    assert row[list(names)].tolist() == pytest.approx([found[name] for name in names.values()], rel=1e-4)
    failed = cases["quality"] < cases["quality"].mean()
    assert row["failure_uncertainty_uaupr"] == pytest.approx(average_precision_score(failed, cases["uncertainty"]))


def test_the_runs_are_nested_in_mlflow(finished, run):
    client = MlflowClient(run.store)
    runs = {
        each.info.run_name: each
        for each in client.search_runs([client.get_experiment_by_name("compared").experiment_id])
    }
    parent = runs.pop(next(name for name in runs if name.startswith("compare")))
    assert len(runs) == 6 and {each.data.tags["mlflow.parentRunId"] for each in runs.values()} == {parent.info.run_id}
    assert {each.info.status for each in (parent, *runs.values())} == {"FINISHED"}
    assert runs["plain seed 0"].data.metrics["gaussian_noise/nll"] == pytest.approx(finished[1]["nll"][1])


def test_finished_runs_are_reused_and_changed_ones_are_not(finished, compare, stages, tmp_path):
    output = shutil.copytree(finished[0], tmp_path / "copy")
    pd.testing.assert_frame_equal(compare(output, *METHODS, *SHIFT), finished[1])
    assert stages == []
    compare(output, "--methods", "plain", "--seeds", "1", "--corruptions", "none", "--alpha", "0.3")
    assert stages == ["fit"]


def test_fewer_cases_under_shift_get_a_clean_row_of_their_own(finished, compare, tmp_path, monkeypatch):
    output = shutil.copytree(finished[0], tmp_path / "copy")
    # So that this row differs from the clean one by its cases alone.
    monkeypatch.setattr("uqmed.transforms.Contrastd.__call__", lambda self, data: data)
    options = ("--corruptions", "contrast", "--severities", "1", "--shift_cases", "2")
    rows = compare(output, "--methods", "plain", "--seeds", "1", *options)
    assert rows["corruption"].tolist() == ["none", "control", "contrast"]
    clean, control, shifted = rows["nll"]
    assert control == pytest.approx(shifted, rel=1e-3) and control != pytest.approx(clean, rel=1e-3)
    assert medians(rows, "nll", shifted=True)["plain"].value == shifted
    assert medians(like_for_like(rows), "nll")["plain"].value == control


def test_a_killed_comparison_goes_on(finished, compare, stages, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    options = (*METHODS, "--seeds", "1", "--corruptions", "none")
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        patch.setattr(Scores, "add", killed)
        compare(tmp_path, *options, status="Interrupted")
    assert compare(tmp_path, *options)["nll"].tolist() == finished[1]["nll"][[0, 2]].tolist()
    assert stages == ["train", "fit", "fit"]


def test_a_method_that_fails_is_a_marked_row(finished, compare, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("<b>no room</b>")

    monkeypatch.setattr(EnsembleInferer, "training_output", broken)
    output = shutil.copytree(finished[0], tmp_path / "copy")
    options = ("--methods", "ensemble,plain", "--seeds", "1", "--corruptions", "none")
    rows = compare(output, *options, status="ensemble failed: RuntimeError")
    assert rows["status"].tolist() == ["error", "ok"] and "no room" in rows["message"][0]
    assert "&lt;b&gt;no room" in (output / "comparison.html").read_text()


def test_a_brought_network_is_not_trained_again(run, mri_data, mri_run, stages, tmp_path):
    places = ["--dataset_dir", str(mri_data / "labelled"), "--output_dir", str(tmp_path), "--ckpt_dir", str(mri_run)]
    options = ["--methods", "tta_noise", "--seeds", "1", "--corruptions", "elastic", "--severities", "1"]
    assert (
        main(["compare", "mri_t1_t2_bayescap", *places, *options, "--max_cases", "3", "--tracking_uri", run.store]) == 0
    )
    rows = pd.read_csv(tmp_path / "comparison.csv")
    assert stages == ["fit"] and rows["cases"].tolist() == [3, 3]
    assert (rows["nll"] < rows["unscaled_nll"]).all()
