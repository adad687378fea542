import math
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from uqmed.errors import InputError
from uqmed.tracking import Tracker


@pytest.fixture
def report(tmp_path):
    (tmp_path / "report.html").write_text("<p>case 7</p>")
    return tmp_path / "report.html"


def test_a_run_holds_settings_versions_metrics_and_private_files(output_dir, report, read_store):
    with Tracker(output_dir, run_name="job") as tracker:
        tracker.log_settings({"seed": 3, "dataset_dir": Path("/data/ixi"), "optimizer": {"lr": 0.001}})
        tracker.log_metrics({"train/loss": 0.5}, step=1)
        tracker.log_metrics({"train/loss": 0.25}, step=2)
        tracker.log_file(report, private=True)

    store = read_store(output_dir)
    run = store.runs["job"]
    assert run.info.status == "FINISHED"
    assert {"seed": "3", "dataset_dir": "/data/ixi", "optimizer/lr": "0.001"}.items() <= run.data.params.items()
    assert {f"version/{name}" for name in ["uqmed", "python", "torch", "monai", "ignite", "mlflow"]} <= {
        *run.data.params
    }
    assert store.curve(run, "train/loss") == [(1, 0.5), (2, 0.25)]
    assert store.files(run) == ["report.html"]


def test_awkward_metrics_are_renamed_or_dropped(output_dir, read_store):
    with Tracker(output_dir, run_name="job") as tracker:
        tracker.log_metrics({"test/psnr": 28, "dice@90%": 0.9, "/../a//b/": 1, "nan": math.nan, "none": None})
        tracker.log_metrics({"infinite": math.inf})

    assert read_store(output_dir).runs["job"].data.metrics == {"test/psnr": 28, "dice_90_": 0.9, "_./a/b": 1}


def test_long_changed_and_many_settings_are_all_kept(output_dir, read_store):
    with Tracker(output_dir, run_name="job") as tracker:
        tracker.log_settings({"epochs": 5, "long": "x" * 9000, **{f"n{i}": i for i in range(150)}})
        tracker.log_settings({"epochs": 5})
        tracker.log_settings({"epochs": 9})

    params = read_store(output_dir).runs["job"].data.params
    assert (params["epochs"], params["epochs.2"], params["n149"], len(params["long"])) == ("5", "9", "149", 6000)
    assert "epochs.3" not in params


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (RuntimeError("out of memory"), "FAILED"),
        (KeyboardInterrupt(), "FAILED"),
        (SystemExit("No weights."), "FAILED"),
        (SystemExit(2), "FAILED"),
        (SystemExit(0), "FINISHED"),
    ],
)
def test_the_status_says_how_the_job_ended(output_dir, read_store, ending, status):
    with pytest.raises(type(ending)), Tracker(output_dir, run_name="job"):
        raise ending

    assert read_store(output_dir).statuses == [("job", status)]


def test_everything_stays_below_an_oddly_named_output_folder(tmp_path, report, monkeypatch, read_store):
    monkeypatch.chdir(tmp_path)
    folder = Path("it's 100%20 #1?")
    with Tracker(folder, run_name="job") as tracker:
        tracker.log_file(report, private=True)

    assert sorted(path.name for path in tmp_path.iterdir()) == [folder.name, "report.html"]
    assert len(list(folder.rglob("report.html"))) == 1
    store = read_store(shlex.split(tracker.ui_command)[-1])
    assert store.files(store.runs["job"]) == ["report.html"]


def test_a_moved_folder_keeps_its_files_and_leaves_the_old_place_alone(output_dir, tmp_path, report, read_store):
    with Tracker(output_dir, run_name="before") as tracker:
        tracker.log_file(report, private=True)
    moved = output_dir.rename(tmp_path / "moved")
    with Tracker(moved, run_name="after") as tracker:
        tracker.log_file(report, private=True)

    assert not output_dir.exists()
    store = read_store(moved)
    assert len(list(moved.rglob("report.html"))) == 2
    assert all(run.info.artifact_uri.startswith(moved.as_uri()) for run in store.runs.values())


def test_a_replaced_database_is_written_and_not_its_predecessor(output_dir, empty_database, read_store):
    for name in ["first", "second"]:
        (output_dir / "mlflow.db").unlink()
        shutil.copy(empty_database, output_dir)
        with Tracker(output_dir, run_name=name):
            pass

    assert read_store(output_dir).statuses == [("second", "FINISHED")]


def test_the_argument_beats_the_variable_which_beats_the_default(tmp_path, empty_database, monkeypatch, read_store):
    variable, argument = (f"sqlite:///{shutil.copy(empty_database, tmp_path / name)}" for name in ["v.db", "a.db"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable)
    with Tracker(tmp_path, run_name="by variable"), Tracker(tmp_path, tracking_uri=argument, run_name="by argument"):
        pass

    assert list(read_store(variable).runs) == ["by variable"]
    assert list(read_store(argument).runs) == ["by argument"]
    assert not (tmp_path / "mlflow.db").exists()


@pytest.mark.parametrize("uri", ["mlruns", "/data/mlruns", "file:///data/mlruns", "C:\\mlruns", "sqlite://"])
def test_a_file_store_is_refused_with_the_cure(tmp_path, uri):
    with pytest.raises(InputError, match=r"--tracking_uri .* sqlite:///FOLDER/mlflow\.db"):
        Tracker(tmp_path, tracking_uri=uri, run_name="job")


def test_a_deleted_experiment_is_refused_with_the_cure(output_dir, read_store):
    client = read_store(output_dir).client
    client.delete_experiment(client.create_experiment("old"))

    with pytest.raises(InputError, match="another --experiment"), Tracker(output_dir, experiment="old", run_name="job"):
        pass


def test_a_damaged_database_costs_one_warning_and_is_left_as_it_is(tmp_path, caplog):
    (tmp_path / "mlflow.db").write_text("not a database " * 100)
    with Tracker(tmp_path, run_name="job") as tracker:
        tracker.log_metrics({"loss": 1.0})

    assert len(caplog.records) == 1
    assert "goes on without tracking" in caplog.text
    assert (tmp_path / "mlflow.db").read_text() == "not a database " * 100


def test_jobs_of_one_name_get_a_run_each(output_dir, read_store):
    with suppress(RuntimeError), Tracker(output_dir, run_name="job"):
        raise RuntimeError
    with Tracker(output_dir, run_name="job"), Tracker(output_dir, run_name="job"):
        assert read_store(output_dir).statuses == [("job", "FAILED"), ("job", "RUNNING"), ("job", "RUNNING")]


def test_logging_outside_the_block_is_an_error(output_dir):
    with pytest.raises(RuntimeError, match="with"):
        Tracker(output_dir, run_name="job").log_metrics({"loss": 1.0})


def test_other_experiments_in_the_database_keep_their_location(output_dir, tmp_path, read_store):
    client, theirs = read_store(output_dir).client, (tmp_path / "mlflow_artifacts").as_uri()
    run = client.create_run(client.create_experiment("theirs", theirs))
    with Tracker(output_dir, run_name="job"):
        pass

    assert client.get_experiment_by_name("theirs").artifact_location == theirs
    assert client.get_run(run.info.run_id).info.artifact_uri == run.info.artifact_uri


@pytest.mark.parametrize("name", ["", "x" * 501])
def test_an_experiment_that_mlflow_would_not_take_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="--experiment"):
        Tracker(tmp_path, experiment=name, run_name="job")


def test_an_experiment_that_exists_but_cannot_be_seen_is_asked_for_twice(output_dir, monkeypatch, caplog):
    with Tracker(output_dir, run_name="first"):
        asked = []
    monkeypatch.setattr("mlflow.MlflowClient.get_experiment_by_name", lambda _, name: asked.append(name))
    with Tracker(output_dir, run_name="second"):
        assert len(asked) == 2 and "without tracking" in caplog.text
