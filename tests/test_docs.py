"""The manual's examples, run as they stand."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests.cohorts import blob_batches, metrics, table
from uqmed.bundle_folders import bundle_names
from uqmed.cli import main
from uqmed.cli.main import _parser
from uqmed.demo import FAILURES

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("bundles/*/docs/*.md")),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def examples(page, **names):
    for block in blocks(page, "python"):
        exec(block, names)
    return names


def loaders(label=lambda mask: mask):
    return {
        f"{name}_loader": [batch | {"label": label(batch["label"])} for batch in blob_batches(12, seed=seed)]
        for seed, name in enumerate(("train", "val", "calibration", "test"))
    }


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return blob_batches(4, seed=9)[0]["image"]


def test_every_page_with_python_has_a_test_below():
    pages = {page.name for page in PAGES if blocks(page, "python")}
    assert pages == {"README.md", "pytorch.md", "pipeline.md", "classification.md", "corruptions.md", "mlflow.md"}


def test_the_readmes_example_runs(images):
    names = examples(ROOT / "README.md", network=nn.Conv2d(1, 2, 3, padding=1), images=images, **loaders())
    assert len(names["result"].decision) == len(names["result"].upper) == len(images)


def test_the_examples_for_your_own_model_run(images):
    volume = np.random.default_rng(0).random((16, 16, 3))
    given = {"network": nn.Conv2d(1, 3, 3, padding=1), "images": images, "volume": volume, **loaders()}
    assert list(examples("pytorch.md", **given)["result"].structures["structure"][:2]) == ["anterior", "posterior"]
    assert examples("pipeline.md", **given)["result"].prediction.shape == (16, 16, 3)
    assert len(table(Path("results"))) == 12


def test_the_example_of_classification_runs(images):
    network = nn.Sequential(nn.Conv2d(1, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    labelled = loaders(lambda mask: mask.flatten(1).sum(1).long() % 3)
    result = examples("classification.md", network=network, images=images, **labelled)["result"]
    assert set(result.classes[0]) <= set(result.class_sets[0]) <= {"nevus", "melanoma", "other"}


def test_the_example_of_a_corruption_runs(images):
    shifted = examples("corruptions.md", image=images[0], mask=(images[0] > 0.5).long())["shifted"]
    assert shifted["label"].shape == images[0].shape and not torch.equal(shifted["image"], images[0])


def test_the_example_of_tracking_runs(images, capsys, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    exec(blocks("mlflow.md", "python")[-1], {})  # the first needs a model, and runs in tracking/test_models.py
    assert Path("run/mlflow.db").exists() and "mlflow ui" in capsys.readouterr().out


def commands():
    """Those in blocks and in the text, but for synopses."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "commands.md")
    found = re.findall(
        r"(?:^|`|&& |-m )uqmed ((?:run|compare) \S+ [^`#&\n]*--[^`#&\n]+|(?:cohort|wrap|export|new|check) [^`#&\n]+)",
        text,
        re.M,
    )
    return sorted(
        {" ".join(command.split()) for command in found if not re.search(r"[|…]|^(run|compare) BUNDLE", command)}
    )


@pytest.mark.parametrize("command", commands())
def test_a_command_parses_and_its_settings_exist(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = shlex.split(command)
    if words[0] not in ("run", "compare"):
        assert _parser().parse_args(words).command == words[0]
    elif words[1] not in bundle_names():  # one that wrap makes, as the tutorial does
        assert _parser().parse_known_args(words)[0].command == words[0]
    else:
        no_rows = pd.DataFrame(columns=["method", "status"])
        with (
            patch("uqmed.workflow.run", autospec=True) as job,
            patch("uqmed.comparison.compare.Comparison.run", return_value=no_rows) as comparison,
        ):
            assert main(words) == 0
        assert job.called or comparison.called


@pytest.mark.slow
def test_the_tutorial_wraps_a_plain_monai_bundle(real_data, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)
    training, *commands = (
        [word.replace("DATA", str(real_data)) for word in shlex.split(line)[1:]]
        for line in "".join(blocks("monai_bundle.md", "bash")).splitlines()
    )
    monkeypatch.setattr(sys, "argv", [*training, "--epochs=1", "--training_patients=6", "--labelled_patients=12"])
    runpy.run_path(str(ROOT / training[0]), run_name="__main__")
    for command in commands:
        assert main([*command, *["--max_epochs=1"] * ("all" in command)]) == 0
    assert metrics(tmp_path / "hippocampus/run")["patients"] == 9
    assert (tmp_path / "hippocampus/run/report.html").exists() and len(table(tmp_path / "hippocampus/new")) == 10


@pytest.mark.slow
def test_the_demo_runs_and_says_that_it_is_simulated(tmp_path, capsys, rendered_plots):
    assert main(["demo", "--output_dir", str(tmp_path)]) == 0
    assert "simulated" in capsys.readouterr().out
    assert all(
        "simulated from the ICBM152" in path.read_text()
        for path in (tmp_path / "report.html", tmp_path / "new/report.html")
    )
    new = table(tmp_path / "new")
    assert (new["decision"][new["case_id"].str.contains("unusual")] == "review").all()
    assert metrics(tmp_path)["psnr"] > 20
    organs = table(tmp_path / "organs/new").set_index("case_id")
    assert organs["reason"][list(FAILURES)].str.contains("to the left of|is missing|usual volume").all()
    assert (organs["decision"] == "accept").sum() >= 10 and "simulated" in (
        tmp_path / "organs/new/report.html"
    ).read_text()


def test_the_reference_pages_are_those_of_the_code():
    for name, page in runpy.run_path(str(ROOT / "scripts/make_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page, "Run scripts/make_reference.py docs"


def test_help_imports_no_heavy_library():
    program = (
        "import sys\nfrom uqmed.cli import main\n"
        "try: main(['--help'])\nfinally: print({'torch', 'monai', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "demo" in done.stdout and done.stdout.endswith("set()\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], name
