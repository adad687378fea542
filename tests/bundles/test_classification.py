import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image
from sklearn import metrics as sk

import uqmed
from tests.cohorts import metrics, save, write_table
from tests.wrapping.bundles import ARGMAX, LOAD, step, write_bundle
from uqmed.cli import main
from uqmed.data import Case, find_cases
from uqmed.datasets import ClassReader, TrainingSet

pytestmark = pytest.mark.usefixtures("without_mlflow")

# Each would be run, rewritten or taken for markup somewhere on its way.
NAMES = ["007", "$print(1)", "@grade #1 <b>"]
SMALL = {"max_epochs": 3, "width": 2, "batch_size": 8, "learning_rate": 0.02, "method": "last_layer", "sigma": 0.05}


def table(folder):
    return pd.read_csv(folder / "cases.csv", dtype={"predicted_class": str, "true_class": str, "class_set": str})


def picture(rng, level, shape=(12, 10)):
    return (60 + 50 * level + rng.normal(0, 15) + rng.normal(0, 10, shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for split, count in {"train": 36, "val": 9, "calibration": 21, "test": 18}.items():
        for number in range(count):
            save(folder / split / NAMES[number % 3] / f"{split}{number}.png", picture(rng, number % 3))
    return folder


@pytest.fixture(scope="module")
def finished(run, data, tmp_path_factory):
    return run("medmnist_vvl", "all", data, tmp_path_factory.mktemp("run"), **SMALL)


def test_the_metrics_are_those_of_the_table(finished):
    cases, found = table(finished), metrics(finished)
    truth = np.array([int(name[4:]) % 3 for name in cases["case_id"]])
    p = cases[[f"probability_{name}" for name in NAMES]].to_numpy()
    answers = [NAMES.index(name.lstrip("'")) for name in cases["predicted_class"]]
    held = np.array(
        [NAMES[k] in cell.lstrip("'").split("|") for k, cell in zip(truth, cases["class_set"], strict=True)]
    )
    expected = {
        "accuracy": sk.accuracy_score(truth, answers),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, answers),
        "auc": sk.roc_auc_score(truth, p, multi_class="ovr"),
        "nll": sk.log_loss(truth, p / p.sum(1, keepdims=True)),
        "loss_set": 1 - held.mean(),
        "set_coverage_1": held[truth == 1].mean(),
        "failure_base_rate": np.mean(truth != answers),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert found["auc"] > 0.7 and (cases["failed"] == (truth != answers)).all()


def test_new_pictures_get_the_stored_names_and_no_maps(run, data, finished, tmp_path):
    cases = table(run("medmnist_vvl", "infer", data / "test", tmp_path, ckpt_dir=finished / "models"))
    columns = ["case_id", "predicted_class", "class_set", "expected_quality"]
    assert cases[columns].equals(table(finished)[columns]) and not (tmp_path / "cases").exists()
    single = uqmed.Pipeline(finished / "models")(data / "test/007/test0.png")
    assert "|".join(single.class_set) == cases.set_index("case_id")["class_set"]["test0"].lstrip("'")


def test_an_unknown_class_fails_its_own_case_alone(run, data, finished, tmp_path):
    rows = [{"image": data / f"test/007/test{n}.png", "label": label} for n, label in ((0, "007"), (3, "nevus"))]
    with pytest.raises(SystemExit, match="The class 'nevus' is unknown"):
        run("medmnist_vvl", "evaluate", write_table(tmp_path / "data", rows), tmp_path, ckpt_dir=finished / "models")
    assert table(tmp_path)["status"].tolist() == ["ok", "error"]


def test_without_a_model_inference_refuses(run, data, tmp_path):
    with pytest.raises(SystemExit, match="no weights to run"):
        run("medmnist_vvl", "infer", data, tmp_path)


def test_the_report_shows_each_class_as_text(finished):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", errors.append)
        page.goto((finished / "report.html").as_uri())
        page.wait_for_selector("#panels[aria-busy=false]")
        assert sorted(page.locator("#panels tbody th").all_text_contents()) == sorted(NAMES)
        assert page.locator("#classes tbody th").all_text_contents() == NAMES
        assert "A failure is a wrong answer" in page.text_content("body") and not errors


def test_volumes_with_several_labels_come_from_an_npz(run, tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in {"train": 12, "val": 4, "test": 6}.items():
        arrays[f"{split}_images"] = rng.integers(0, 256, (count, 8, 8, 8), np.uint8)
        arrays[f"{split}_labels"] = rng.integers(0, 2, (count, 3), np.uint8)
    np.savez_compressed(tmp_path / "own.npz", **arrays)
    run("medmnist_vvl", "all", tmp_path / "own.npz", tmp_path / "run", **SMALL | {"max_epochs": 1, "image_side": 17})
    answers = table(tmp_path / "run")["predicted_class"].fillna("").str.split("|")
    right = [[str(k) in names for k in range(3)] for names in answers] == arrays["test_labels"]
    assert metrics(tmp_path / "run")["accuracy"] == pytest.approx(right.mean())


def test_training_images_beyond_the_memory_budget_keep_their_labels(data, tmp_path):
    cases, reader = find_cases(data, labelled=True).select("val"), ClassReader(dict, class_names=NAMES)
    blank = Case("blank", "blank", (save(tmp_path / "blank.png", np.zeros((12, 10), np.uint8)),), classes=("007",))
    items = TrainingSet([blank, *cases], reader, cache_gb=0, cache_dir=tmp_path)
    for item, case in zip(items, cases, strict=True):
        assert np.array_equal(item["image"][0], Image.open(case.images[0]))
        assert NAMES[item["label"].argmax()] == case.images[0].parent.name


def test_a_coronal_slice_is_read_as_a_radiologist_sees_it(tmp_path):
    values = np.zeros((4, 1, 6), np.float32)
    values[-1, 0, -1] = 1  # the patient's right, at the top
    nib.save(nib.Nifti1Image(values, np.eye(4)), tmp_path / "a.nii")
    inputs = ClassReader(dict).sample(Case("a", "a", (tmp_path / "a.nii",)), labelled=False).inputs
    assert inputs.shape == (1, 1, 6, 4) and inputs[0, 0, 0, 0] == 1


def test_a_wrapped_classifier_gives_its_own_answers(run, data, tmp_path):
    network = {"_target_": "Classifier", "in_shape": [1, 32, 32], "classes": 3, "channels": [2], "strides": [2]}
    before = [*LOAD, step("Resized", spatial_size=[32, 32]), step("NormalizeIntensityd")]
    stated = {"network_data_format": {"outputs": {"pred": {"channel_def": dict(enumerate(NAMES))}}}}
    theirs = write_bundle(
        tmp_path / "theirs", {"network_def": network, "before": before, "after": [ARGMAX], "metadata": stated}
    )
    assert main(["wrap", str(theirs), str(tmp_path / "ours")]) == 0
    cases = table(run(tmp_path / "ours", "all", data, tmp_path / "run", max_epochs=1)).set_index("case_id")

    parts = ConfigParser({"network": network, "before": {"_target_": "Compose", "transforms": before}})
    original = parts.get_parsed_content("network").eval()
    original.load_state_dict(torch.load(theirs / "models/best.pt"))
    paths = list(data.glob("test/*/*.png"))
    answers = original(
        torch.stack([parts.get_parsed_content("before")({"image": path})["image"] for path in paths])
    ).argmax(1)
    assert [cases["predicted_class"][path.stem].lstrip("'") for path in paths] == [NAMES[k] for k in answers]
    assert len(set(answers.tolist())) > 1
