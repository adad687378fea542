"""Two CPU processes over gloo on loopback, started as torchrun starts them."""

import json

import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

from tests.cohorts import metrics, read_map, table, write_pictures, write_table
from tests.torchrun import torchrun
from uqmed import processes
from uqmed.model.folder import ModelFolder
from uqmed.workflow.opening import open_job

SETTINGS = {"max_epochs": 2, "filters": [4, 8], "image_size": [16, 16], "batch_size": 2}
# One start of two processes runs all the jobs, since a start takes longer than they do.
PROGRAM = """
import json, sys
from pathlib import Path
from torch import distributed
from uqmed.cli import main
from uqmed.handlers import MeanScore
from uqmed.tasks import Segmentation

seen = {"cases": [], "fitness": []}
compute, fitness = MeanScore.compute, Segmentation.fitness
MeanScore.compute = lambda self: seen["cases"].append(self._cases) or compute(self)
Segmentation.fitness = lambda *given: seen["fitness"].append(fitness(*given)) or seen["fitness"][-1]

distributed.init_process_group("gloo")
distributed.destroy_process_group = lambda *_: None
for command in sys.argv[1:]:
    assert main(command.split("|")) == 0
Path(__file__).with_name(f"seen{distributed.get_rank()}.json").write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    data = write_pictures(folder / "data", (16, 16), splits={"train": 7, "val": 5, "calibration": 21, "test": 7})
    rows = pd.read_csv(data / "dataset.csv")
    # One test patient has cases in both processes' shares.
    rows["patient_id"] = [f"p{min(number, 35)}" for number in range(len(rows))]
    write_table(data, rows)
    write_table(folder / "single", [{"image": data / "p0.png"}])
    shared = ["--device=cpu", f"--tracking_uri={run.store}", "--experiment=processes"]
    training = [f"--{name}={value}" for name, value in SETTINGS.items()] + ["--overlay=multi_gpu_train"]
    jobs = [
        ["all", f"--dataset_dir={data}", f"--output_dir={folder / 'two'}", "--save_images=true", *training],
        [
            "infer",
            f"--dataset_dir={folder / 'single'}",
            f"--output_dir={folder / 'new'}",
            f"--ckpt_dir={folder / 'two'}",
        ],
    ]
    commands = ["|".join(["run", "isic_lesion_vvl", *job, *shared]) for job in jobs]
    (folder / "log").write_text(torchrun(folder, PROGRAM, *commands))
    return folder


def test_calibration_and_evaluation_equal_one_processs(folder, run):
    two, one = folder / "two", folder / "one"
    settings = {"ckpt_dir": two, "stages": ["calibrate", "evaluate"], "save_images": True}
    run("isic_lesion_vvl", "all", folder / "data", one, **settings)
    calibrations = [ModelFolder.read(place / "models").calibration for place in (one, two)]
    assert calibrations[0].thresholds.bounds == calibrations[1].thresholds.bounds
    assert calibrations[0].scales == pytest.approx(calibrations[1].scales)
    assert (metrics(two)["cases"], metrics(two)["patients"]) == (7, 3)
    assert metrics(two) == pytest.approx(metrics(one), rel=1e-4, abs=1e-6)
    # The last bits of the two calibrations differ, and so do their digests.
    pd.testing.assert_frame_equal(*(table(place).drop(columns="model") for place in (two, one)), rtol=1e-4)
    for case in table(two)["case_id"]:
        assert (read_map(two, case, "upper") == read_map(one, case, "upper")).all()
    assert (two / "report.html").read_text().count("data:image") == (one / "report.html").read_text().count(
        "data:image"
    )


def test_validation_is_shared_and_scores_what_one_process_would(folder, run):
    first, second = (json.loads((folder / f"seen{rank}.json").read_text()) for rank in (0, 1))
    assert (set(first["cases"]), set(second["cases"])) == ({2}, {3})
    assert first["fitness"] == second["fitness"]

    places = {"dataset_dir": str(folder / "data"), "output_dir": str(folder / "again"), "device": "cpu"}
    job = open_job("isic_lesion_vvl", "train", **SETTINGS, **places)
    job.get("network").load_state_dict(ModelFolder.read(folder / "two/models").network)
    batches = [(batch["image"], batch["label"]) for batch in job.get("validate::dataloader")]
    with torch.no_grad():
        alone = job.get("task").fitness(job.get("network").eval(), batches)
    assert first["fitness"][0] == pytest.approx(list(alone), rel=1e-4)
    client = MlflowClient(run.store)
    training = client.search_runs([client.get_experiment_by_name("processes").experiment_id])[-1].info.run_id
    best = max(score.value for score in client.get_metric_history(training, "val/dice"))
    assert best == pytest.approx(alone.quality, rel=1e-4)


def test_no_process_is_left_without_a_validation_case(monkeypatch):
    monkeypatch.setattr(processes, "_place", {"rank": 0, "count": 3})
    assert [list(processes.validation_share("abcdef"[:cases])) for cases in (2, 3, 6)] == [[0, 1], [0], [0, 1]]


def test_fewer_cases_than_processes(folder):
    assert table(folder / "new")["status"].tolist() == ["ok"]


def test_each_job_has_one_mlflow_run_and_one_voice(folder, run):
    client = MlflowClient(run.store)
    runs = client.search_runs([client.get_experiment_by_name("processes").experiment_id])
    assert [each.info.status for each in runs] == ["FINISHED"] * 2
    assert len(client.get_metric_history(runs[-1].info.run_id, "train/loss")) == 2
    assert (folder / "log").read_text().count("Stage train") == 1


def test_the_overlay_without_torchrun_says_so(run, folder):
    with pytest.raises(SystemExit, match="needs torchrun"):
        run("isic_lesion_vvl", "all", folder / "data", folder / "alone", "multi_gpu_train")
