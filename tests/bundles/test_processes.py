"""Two CPU processes over gloo on loopback, started as torchrun starts them."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.cohorts import metrics, read_map, table, write_pictures, write_table
from uqmed.model.folder import ModelFolder

SETTINGS = {"max_epochs": 2, "filters": [4, 8], "image_size": [16, 16], "batch_size": 2, "sigma": 0.1}
# One start of two processes runs all the jobs, since a start takes longer than they do.
PROGRAM = """
import sys
from torch import distributed
from uqmed.cli import main

distributed.init_process_group("gloo")
distributed.destroy_process_group = lambda *_: None
for command in sys.argv[1:]:
    assert main(command.split("|")) == 0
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
    (folder / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    loopback = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    commands = ["|".join(["run", "isic_lesion_vvl", *job, *shared]) for job in jobs]
    done = subprocess.run(
        [*torchrun, *loopback, folder / "program.py", *commands],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (folder / "log").write_text(done.stdout)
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
