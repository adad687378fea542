"""The manual's examples, run as they stand."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from tests.cohorts import blob_batches, metrics, table
from uqmed.cli import main

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaders = {
        f"{name}_loader": blob_batches(12, seed=seed)
        for seed, name in enumerate(("train", "val", "calibration", "test"))
    }
    names = {"network": nn.Conv2d(1, 2, 3, padding=1), "images": loaders["test_loader"][0]["image"], **loaders}
    names["volume"] = np.random.default_rng(0).random((16, 16, 3))
    for block in blocks("own_model.md", "python"):
        exec(block, names)
    assert names["result"].upper.shape == (16, 16, 3)
    assert len(table(tmp_path / "results")) == 12


def test_the_tutorial_wraps_a_plain_monai_bundle(real_data, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)
    training, *commands = (
        [word.replace("DATA", str(real_data)) for word in shlex.split(line)[1:]]
        for line in blocks("own_model.md", "bash")[0].splitlines()
    )
    monkeypatch.setattr(sys, "argv", [*training, "--epochs=1", "--training_patients=6", "--labelled_patients=12"])
    runpy.run_path(str(ROOT / training[0]), run_name="__main__")
    for command in commands:
        assert main([*command, *["--max_epochs=1"] * ("all" in command)]) == 0
    assert metrics(tmp_path / "hippocampus/run")["patients"] == 9
    assert (tmp_path / "hippocampus/run/report.html").exists() and len(table(tmp_path / "hippocampus/new")) == 10


def test_the_demo_runs_and_says_that_it_is_simulated(tmp_path, capsys):
    assert main(["demo", "--output_dir", str(tmp_path)]) == 0
    assert "simulated" in capsys.readouterr().out
    assert all(
        "simulated from the ICBM152" in path.read_text()
        for path in (tmp_path / "report.html", tmp_path / "new/report.html")
    )
    new = table(tmp_path / "new")
    assert (new["decision"][new["case_id"].str.contains("unusual")] == "review").all()
    assert metrics(tmp_path)["psnr"] > 20


def test_help_imports_no_heavy_library():
    program = (
        "import sys\nfrom uqmed.cli import main\n"
        "try: main(['--help'])\nfinally: print({'torch', 'monai', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "demo" in done.stdout and done.stdout.endswith("set()\n")


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("bundles/*/docs/*.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
