import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from tests.cohorts import save, write_table
from uqmed.bundle_folders import BUNDLES
from uqmed.cli import main
from uqmed.engines import TrainingPass
from uqmed.model.folder import ModelFolder

BUNDLE = "mri_t1_t2_bayescap"


@pytest.fixture
def refusal(run, mri_data, tmp_path):
    def refusal(stage="all", data=mri_data / "labelled", bundle=BUNDLE, **settings):
        with pytest.raises(SystemExit) as stop:
            run(bundle, stage, data, tmp_path / "out", **settings)
        assert len(str(stop.value).splitlines()) <= 7
        return str(stop.value)

    return refusal


@pytest.fixture
def models(mri_run, tmp_path):
    return shutil.copytree(mri_run / "models", tmp_path / "out/models")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epocs": 1}, "Unknown setting --epocs. Did you mean --"),
        ({"alpha": 1.5}, "--alpha should be less than 1"),
        ({"max_epochs": "many"}, "--max_epochs should be a valid integer"),
        ({"max_epochs": True}, "--max_epochs needs a value"),
        ({"overwrite": "perhaps"}, "--overwrite should be a valid boolean"),
        ({"method": "laplace"}, "Choose from: bayescap"),
        ({"device": "cuda:99"}, "--device cpu"),
        ({"device": "meta"}, "--device cpu"),
        ({"device": "cuda:256"}, "Unknown device"),
        ({"dataset_dir": 202401}, "write ./ before its name"),
        ({"escape_rate": 0.1, "failure_rate": 0.1}, "Give one of them"),
        ({"filters": [4, 8]}, "Unknown setting --filters"),
        ({"layers": "last"}, "Unknown setting --layers"),
        ({"split": "all"}, "Run that stage alone"),
        ({"ckpt_dir": "nowhere"}, "does not exist"),
    ],
)
def test_a_bad_setting_is_named_before_any_work(refusal, tmp_path, settings, words):
    assert words in refusal(**settings)
    assert not (tmp_path / "out").exists()


def test_an_item_that_cannot_be_built_is_named(refusal):
    assert "The config's network cannot be built. IndexError" in refusal(**{"network_def::spatial_dims": 7})


def test_two_networks_in_one_bundle_are_refused(refusal, tmp_path):
    copy = shutil.copytree(BUNDLES / BUNDLE, tmp_path / "copy", ignore=shutil.ignore_patterns("models"))
    path = copy / "configs/train.yaml"
    path.write_text(path.read_text().replace('width: "@width"', "width: 2"))
    assert "differ in network_def" in refusal(bundle=copy)


def test_missing_and_empty_data_and_a_missing_column_are_named(refusal, tmp_path):
    assert "does not exist" in refusal(data=tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    assert "holds no" in refusal(data=tmp_path / "empty")
    assert "label" in refusal(data=write_table(tmp_path / "table", [{"image": "a.nii"}]))


def test_a_patient_in_two_splits_is_refused(refusal, tmp_path):
    rows = [
        {"image": f"{split}.nii", "label": "b.nii", "patient_id": "7", "split": split} for split in ("train", "test")
    ]
    assert "Patient '7' is in train and test" in refusal(data=write_table(tmp_path / "table", rows))


def test_every_unreadable_training_case_is_named_and_the_run_is_failed(refusal, run, tmp_path):
    good = np.random.default_rng(0).random((8, 8, 1), np.float32)
    save(tmp_path / "in/good.nii", good)
    save(tmp_path / "in/nan.nii", np.where(good > 0.5, np.nan, good))
    (tmp_path / "in/torn.nii").write_text("half a file")
    splits = [("nan", "train"), ("torn", "train"), ("good", "train")]
    rows = [{"image": f"{name}.nii", "label": "good.nii", "split": split} for name, split in splits]
    rows += [
        {"image": save(tmp_path / f"in/{s}.nii", good).name, "label": "good.nii", "split": s}
        for s in ("val", "calibration")
    ]
    message = refusal(data=write_table(tmp_path / "in", rows), experiment="crash")
    assert "Case nan:" in message and "NaN" in message and "Case torn:" in message
    client = MlflowClient(run.store)
    (found,) = client.search_runs([client.get_experiment_by_name("crash").experiment_id])
    assert found.info.status == "FAILED"


def test_a_size_that_the_network_cannot_take_is_named(refusal):
    assert "halves the image" in refusal(patch_size=50)


def test_without_weights_nothing_runs(refusal, tmp_path):
    bare = shutil.copytree(BUNDLES / BUNDLE, tmp_path / "bare", ignore=shutil.ignore_patterns("models"))
    assert "no weights to run" in refusal("infer", bundle=bare)
    assert "--ckpt_dir shipped" in refusal("fit")


def test_weights_of_another_network_are_refused(refusal, tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    assert "do not fit the network" in refusal("fit", ckpt_dir=tmp_path / "other.pt")


def test_a_pickled_object_is_not_loaded(refusal, tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2)}, tmp_path / "whole.pt")
    assert "unpickled" in refusal("fit", ckpt_dir=tmp_path / "whole.pt")


def test_a_calibration_of_other_weights_is_refused(refusal, models):
    weights = torch.load(models / "uncertainty.pt", weights_only=True)
    torch.save({name: tensor + 1 for name, tensor in weights.items()}, models / "uncertainty.pt")
    assert "calibration.json belongs to other weights" in refusal("infer")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 3}, "format version 3"), ({"settings": {"width": "$print(1)"}}, "no plain value")],
)
def test_a_newer_or_doctored_manifest_is_refused(refusal, models, change, words):
    (models / "uqmed.json").write_text(json.dumps(json.loads((models / "uqmed.json").read_text()) | change))
    assert words in refusal("infer")


@pytest.mark.parametrize("stage", ["all", "train", "fit"])
def test_trained_weights_are_replaced_only_when_asked(refusal, models, stage):
    assert "--overwrite true" in refusal(stage, overwrite="false")


def test_a_run_that_is_cut_off_leaves_the_earlier_model(refusal, models, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = ModelFolder.read(models).digest
    monkeypatch.setattr("uqmed.engines.fitting.fit", interrupt)
    assert "Interrupted" in refusal(overwrite=True, max_epochs=1, width=2)
    assert ModelFolder.read(models).digest == before


def test_a_full_disk_leaves_the_earlier_model_and_no_half_file(models, monkeypatch):
    stored, write = ModelFolder.read(models), Path.write_bytes

    def fill_up(path, content):
        write(path, content[:10] if "uncertainty" in path.name else content)
        if "uncertainty" in path.name:
            raise OSError(28, "No space left on device")

    changed = ModelFolder(
        {name: tensor + 1 for name, tensor in stored.network.items()}, stored.manifest, stored.uncertainty
    )
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(ValueError, match="No space left on device"):
        changed.write(models)
    assert ModelFolder.read(models).digest == stored.digest
    assert not list(models.glob(".partial*"))


def test_the_command_line_names_an_unknown_bundle_and_a_stray_word(capsys):
    assert main(["run", "brain", "all"]) == 1
    assert BUNDLE in capsys.readouterr().err
    assert main(["run", BUNDLE, "all", "--dataset_dir", "My", "Scans"]) == 1
    assert "quote paths with spaces" in capsys.readouterr().err


def test_running_out_of_memory_names_the_setting_to_lower(run, mri_data, mri_run, tmp_path, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(TrainingPass, "__call__", no_room)
    with pytest.raises(SystemExit, match="memory ran out. Lower --batch_size"):
        run("mri_t1_t2_bayescap", "fit", mri_data / "labelled", tmp_path, ckpt_dir=mri_run)
