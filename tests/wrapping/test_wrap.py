import os
import shutil
from dataclasses import replace
from importlib import import_module

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser, create_workflow, verify_metadata, verify_net_in_out
from PIL import Image

import uqmed
from tests.cohorts import blob, read_map, save, table, write_table
from tests.wrapping.bundles import ARGMAX, FORMS, LOAD, forget_scripts, on, run_with_monai, step, unet, write_bundle
from uqmed.bundle_folders import make_importable
from uqmed.cli import main
from uqmed.model.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

AFFINE = np.array([[0, -1.25, 0, 9], [1, 0, 0, 5], [0, 0, 1.5, 0], [0, 0, 0, 1]])


def write_cases(folder, name):
    rng, rows = np.random.default_rng(0), []
    for number in range(13):
        image, label = blob(
            (20, 28) if name == "pictures" else (14, 12, 10),
            rng,
            3 if name.startswith(("largest", "overlapping")) else 2,
        )
        image[:2] = 0
        if name == "pictures":
            image = (60 * image + 90).clip(0, 255).astype(np.uint8)
        ending = ".png" if name == "pictures" else ".nii.gz"
        row = {"image_1": save(folder / f"c{number}{ending}", image, AFFINE)}
        if "overlapping" in name:
            row["image_2"], label = save(folder / f"second{number}{ending}", image**2, AFFINE), label * 2
        rows.append(row | {"label": save(folder / f"label{number}{ending}", label, AFFINE), "case_id": f"c{number}"})
    write_table(folder, rows)
    return [[path for column, path in row.items() if column.startswith("image")] for row in rows]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", FORMS)
def test_the_wrapped_bundle_predicts_what_the_original_does_in_every_voxel(name, run, tmp_path):
    theirs, ours = write_bundle(tmp_path / "theirs", FORMS[name]), tmp_path / "ours"
    images = write_cases(tmp_path / "data", name)
    run_with_monai(theirs, images, tmp_path / "expected")
    before = contents(theirs)
    assert main(["wrap", str(theirs), str(ours)]) == 0
    assert contents(theirs) == before
    shutil.rmtree(theirs)
    out = run(ours, "all", tmp_path / "data", tmp_path / "out", max_epochs=1, save_images=True, alpha=0.3)

    assert len(table(out)) == 10
    for case_id in table(out)["case_id"]:
        (path,) = (tmp_path / "expected").glob(f"{case_id}.*")
        found = read_map(out, case_id, "prediction")
        if name == "pictures":
            assert np.array_equal(found > 0, np.asarray(Image.open(path)) > 0)
        else:
            both = (nib.load(path), nib.Nifti1Image(found, AFFINE))
            assert np.array_equal(*(nib.as_closest_canonical(image).get_fdata() for image in both))
        assert len(np.unique(found)) > 1
    again = uqmed.Pipeline(out / "models", bundle=ours, device="cpu")(images[int(case_id[1:])]).prediction
    assert np.array_equal(np.asarray(getattr(again, "dataobj", again)) > 0, found > 0)


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_the_result_is_a_valid_bundle_that_says_what_was_found(tmp_path, capsys):
    theirs, ours = write_bundle(tmp_path / "theirs", FORMS["overlapping labels from scripts"]), tmp_path / "ours"
    assert main(["wrap", str(theirs), str(ours), "--method", "error_cap"]) == 0
    said = capsys.readouterr().out
    assert "Task: segmentation" in said and "sigmoid, with the label values [[1, 4], [1, 2, 4], [4]]" in said
    metadata = str(ours / "configs/metadata.json")
    verify_net_in_out(
        "network_def", metadata, str(ours / "configs/inference.yaml"), device="cpu", bundle_root=str(ours)
    )
    if schema := os.environ.get("UQMED_SCHEMA"):
        verify_metadata(metadata, filepath=schema)
    for config, kind in (("train", "train"), ("inference", "infer")):
        assert (
            create_workflow(config_file=str(ours / f"configs/{config}.yaml"), workflow_type=kind).check_properties()
            == []
        )


def without_weights(folder):
    (folder / "models/best.pt").unlink()


def with_a_pickle(folder):
    torch.save(torch.nn.Linear(1, 1), folder / "models/best.pt")


def with_a_missing_package(folder):
    config = folder / "configs/inference.json"
    config.write_text(config.read_text().replace('"UNet"', '"absent.UNet"'))


CLASSIFIER = {"_target_": "Classifier", "in_shape": [1, 32, 32], "classes": 2, "channels": [2], "strides": [2]}


@pytest.mark.parametrize(
    ("change", "spoil", "options", "words"),
    [
        ({}, lambda folder: shutil.rmtree(folder / "configs"), [], "is no MONAI bundle"),
        ({}, without_weights, [], "pass --weights"),
        ({}, with_a_pickle, [], "state_dict()"),
        ({}, with_a_missing_package, [], "cannot be built here"),
        ({"before": [*LOAD, step("Transposed", indices=[0, 2, 1])]}, None, [], "preprocessing moves"),
        ({"after": [ARGMAX, step("Lambdad", "pred", func="$lambda x: x.flip(1)")]}, None, [], "postprocessing moves"),
        ({"before": [*LOAD, on("image", "x * 0")]}, None, [], "preprocessing leaves nothing"),
        ({"after": [ARGMAX, on("pred", "x * 0")]}, None, [], "postprocessing leaves nothing"),
        ({"after": [ARGMAX, on("pred", "1 - x")]}, None, [], "marks most"),
        ({"after": [on("pred", "x.sigmoid()[1:]")]}, None, ["--task", "segmentation"], "no labels"),
        ({"after": [on("pred", "x * 1000")]}, None, ["--task", "regression"], "changes the image's units"),
        ({"before": [step("LoadImaged", reader="NumpyReader"), LOAD[1]]}, None, [], "reads with a NumpyReader"),
        ({"before": [step("LoadImaged", shuffle=True), LOAD[1]]}, None, [], "the option shuffle"),
        ({"before": LOAD[1:]}, None, [], "does not start with LoadImaged"),
        (
            {"network_def": unet(3, 1, 2), "before": [step("LoadImaged", reader="PydicomReader"), LOAD[1]]},
            None,
            [],
            "Add an Orientationd",
        ),
        ({"evaluator": {"prepare_batch": "$lambda batch, *_: (-batch['image'], None)"}}, None, [], "prepare_batch"),
        ({"network_def": CLASSIFIER, "after": [step("AsDiscreted", "pred", threshold=0.3)]}, None, [], "threshold 0.3"),
        (
            {"after": [], "training": [step("ScaleIntensityd", "label", maxv="$torch.ones(1)")]},
            None,
            ["--task", "regression"],
            "plain numbers",
        ),
        ({"after": []}, None, [], "Pass --task"),
        ({"network_def": CLASSIFIER, "after": [ARGMAX]}, None, ["--task", "segmentation"], "does not suit"),
        ({"network_def": CLASSIFIER, "after": []}, None, [], "Pass --task classification"),
        ({}, None, ["--regions", "[[1],[2]]"], "the network has 1 structures"),
        ({}, None, ["--method", "bayescap"], "Choose from: vvl"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_and_leaves_nothing(change, spoil, options, words, tmp_path, capsys):
    theirs = write_bundle(tmp_path / "theirs", FORMS["pictures"] | change)
    if spoil:
        spoil(theirs)
    assert main(["wrap", str(theirs), str(tmp_path / "ours"), *options]) == 1
    assert words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [theirs]


def test_new_makes_a_copy_and_replaces_nothing(tmp_path, capsys):
    assert main(["new", "stored_predictions", str(tmp_path / "mine")]) == 0
    assert (tmp_path / "mine/configs/train.yaml").is_file()
    assert main(["new", "stored_predictions", str(tmp_path / "mine")]) == 1
    assert "not an empty folder" in capsys.readouterr().err


def test_each_bundle_gets_its_own_scripts_with_or_without_an_init_file(tmp_path):
    for name in ("first", "second", "third"):
        (scripts := tmp_path / name / "scripts").mkdir(parents=True)
        (scripts / "steps.py").write_text(f"NAME = {name!r}")
        if name != "second":
            (scripts / "__init__.py").touch()
        make_importable(scripts.parent)
        assert name == import_module("scripts.steps").NAME
    for folder in tmp_path.iterdir():
        forget_scripts(folder)


def test_a_calibration_goes_with_a_copy_of_its_bundle_and_with_no_other(run, tmp_path):
    form = FORMS[name := "inverted probabilities"]
    write_cases(tmp_path / "data", name)
    theirs, ours = write_bundle(tmp_path / "theirs", form), tmp_path / "ours"
    assert main(["wrap", str(theirs), str(ours)]) == 0
    models = run(ours, "all", tmp_path / "data", tmp_path / "out", max_epochs=1, alpha=0.3) / "models"
    copy, retrained, edited = (shutil.copytree(ours, tmp_path / kind) for kind in ("copy", "retrained", "edited"))
    assert uqmed.Pipeline(models, bundle=copy, device="cpu").model.calibration.thresholds

    weights = ModelFolder.read(ours / "models")
    replace(weights, network={key: value + 1 for key, value in weights.network.items()}).write(retrained / "models")
    (path,) = edited.glob("original/configs/inference.*")
    config = ConfigParser.load_config_file(path)
    config["postprocessing"]["transforms"].insert(0, {"_target_": "Identityd", "keys": "pred"})
    ConfigParser.export_config_file(config, path, fmt=path.suffix[1:])
    for bundle in (retrained, edited):
        with pytest.raises(uqmed.InputError, match="other weights or steps"):
            uqmed.Pipeline(models, bundle=bundle, device="cpu")
