"""``accept`` is a claim. Stored masks stand for a model, as their quality can be chosen."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from scipy import ndimage
from torch import nn

import uqmed
from tests.cohorts import blob, blob_batches, body, metrics, save, table, write_table
from uqmed.data.inventory import take_inventory
from uqmed.engines import calibrator
from uqmed.model.folder import ModelFolder

BUNDLE = "stored_predictions"


def cohort(folder, count, *, seed, moved=0, splits=(), change=lambda image: image):
    """Each mask is the truth, moved by some pixels. Every sixth lacks a pixel, or they would be taken for copies."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        image, label = blob((24, 24), rng)
        files = {"image": change(image), "label": label, "prediction": np.roll(label, moved, axis=0)}
        files["prediction"].flat[files["prediction"].argmax()] *= number % 6 != 5
        row = {name: save(folder / f"{name}{number}.nii", array[..., None]).name for name, array in files.items()}
        rows.append(row | {"patient_id": f"p{seed}-{number}"} | ({"split": splits[number]} if splits else {}))
    return write_table(folder, rows)


def edit(folder, change):
    change(pd.read_csv(folder / "dataset.csv")).to_csv(folder / "dataset.csv", index=False)
    return folder


def thresholds(folder):
    return ModelFolder.read(folder / "models").calibration.thresholds


@pytest.fixture(scope="module")
def good(run, tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("good"), ["val"] * 12 + ["calibration"] * 30 + ["test"] * 12
    data = cohort(folder / "clinic", len(splits), seed=0, moved=1, splits=splits)
    return run(BUNDLE, "all", data, folder / "run", max_epochs=1, alpha=0.2, failure_threshold=0.6)


@pytest.fixture
def copy(good, tmp_path):
    shutil.copytree(good / "models", tmp_path / "run/models")
    return tmp_path / "run"


def test_a_good_model_is_accepted_under_promises_that_name_their_data(good):
    assert (table(good)["decision"] == "accept").mean() > 0.7
    page = (good / "report.html").read_text()
    assert "Calibrated on 30 patients of clinic" in page and "a Dice below 0.6" in page


def test_a_poor_model_accepts_nothing(run, good, tmp_path):
    data = cohort(tmp_path / "in", 50, seed=1, moved=7, splits=["val"] * 10 + ["calibration"] * 30 + ["test"] * 10)
    rows = table(run(BUNDLE, "all", data, tmp_path / "out", max_epochs=1))
    assert rows["dice"].mean() < 0.4 and rows["reason"].str.contains("accepts none").all()


def test_a_classifier_that_knows_only_the_commonest_class_accepts_nothing():
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    network[1].bias.data, network[1].weight.data = torch.tensor([3.0, 0]), network[1].weight.data / 5
    batches = [(batch["image"], torch.tensor([0, 0, 0, 1])) for batch in blob_batches(80)]
    model = uqmed.attach(network, task="classification", method="plain", example=batches[0][0]).calibrate(batches)
    assert all("commonest answer" in reason for reason in model.predict(batches[0][0]).reason)


def test_images_of_another_kind_go_to_review_one_by_one_and_void_their_batch(run, good, tmp_path, capsys):
    usual = pd.read_csv(cohort(tmp_path / "in", 3, seed=3) / "dataset.csv")
    data = cohort(tmp_path / "other", 8, seed=2, change=lambda image: ndimage.gaussian_filter(image, 2))
    paths = usual[["image", "label", "prediction"]].map(lambda name: f"../in/{name}")
    edit(data, lambda rows: pd.concat([rows, usual.assign(**paths)]))
    rows = table(out := run(BUNDLE, "infer", data, tmp_path / "out", ckpt_dir=good))
    assert (rows["shift_p"][:8] <= 0.05).all() and (rows["shift_p"][8:] > 0.05).any()
    assert set(rows["decision"]) == {"review"} and set(rows["guarantee"]) == {"void"}
    assert rows["reason"].str.contains("as a whole").all() and rows["message"].str.contains("void").all()
    assert "at most" not in capsys.readouterr().out + (out / "report.html").read_text().partition("<script")[0]


def test_a_wrong_header_voids_its_case_and_another_order_of_axes_does_not(run, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(["val"] * 5 + ["calibration"] * 19 + ["test"] * 3):
        image, label = body((14, 16, 12), rng)
        files = {"image": image, "label": label, "prediction": np.roll(label, number % 2, axis=0)}
        rows.append({name: save(tmp_path / f"{name}{number}.nii", array) for name, array in files.items()})
        rows[-1]["split"] = split
    for name in files:
        nib.save(nib.load(rows[-2][name], mmap=False).as_reoriented([[2, -1], [0, -1], [1, 1]]), rows[-2][name])
        save(rows[-1][name], files[name], np.diag([1, 1, -1, 1.0]))
    found = table(run(BUNDLE, "all", write_table(tmp_path, rows), tmp_path / "out"))
    assert list(found["guarantee"]) == ["valid", "valid", "void"] and found["decision"][2] == "review"
    assert "flipped along its head-foot axis" in found["message"][2] and found["message"][2] in found["reason"][2]


def test_eighteen_patients_accept_nothing_and_say_why(run, good, tmp_path):
    data = cohort(tmp_path / "in", 22, seed=4, splits=["calibration"] * 18 + ["test"] * 4)
    run(BUNDLE, "calibrate", data, tmp_path, ckpt_dir=good, split="calibration", escape_rate=0.2)
    assert table(run(BUNDLE, "evaluate", data, tmp_path))["reason"].str.contains("shift needs 19").all()


def test_recalibrating_keeps_the_settings_and_the_earlier_calibration(run, copy, tmp_path):
    before = (copy / "models/calibration.json").read_bytes()
    run(BUNDLE, "calibrate", cohort(tmp_path / "in", 20, seed=5), copy, escape_rate=0.1)
    expected = {"alpha": 0.2, "failure_threshold": 0.6, "escape_rate": 0.1}
    assert expected.items() <= thresholds(copy).settings.items() and thresholds(copy).patients == 20
    (earlier,) = (copy / "models/earlier").iterdir()
    assert (earlier / "calibration.json").read_bytes() == before and ModelFolder.read(earlier).calibration
    run(BUNDLE, "calibrate", tmp_path / "in", copy, alpha=0.1)
    assert thresholds(copy).guarantee.alpha == 0.1


def test_three_patients_do_not_replace_thirty(run, copy, tmp_path):
    with pytest.raises(SystemExit, match="30 patients of clinic, and 3 are too few"):
        run(BUNDLE, "calibrate", cohort(tmp_path / "in", 3, seed=6), copy)
    assert thresholds(copy).patients == 30


def test_unreadable_files_stop_calibration_with_all_causes(run, copy, tmp_path):
    data = cohort(tmp_path / "in", 22, seed=7)
    (data / "image3.nii").write_text("damaged")
    (data / "label20.nii").unlink()
    with pytest.raises(SystemExit, match=r"(?s)2 cases cannot be used.*image3\.nii.*label20\.nii"):
        run(BUNDLE, "calibrate", data, copy)
    assert thresholds(copy).patients == 30


def test_a_case_that_runs_out_of_memory_counts_as_the_worst(run, copy, tmp_path, monkeypatch):
    observe = calibrator.observe

    def failing(model, sample, *more):
        if sample.case_id == "image3":
            raise MemoryError
        return observe(model, sample, *more)

    monkeypatch.setattr(calibrator, "observe", failing)
    with pytest.raises(SystemExit, match="memory ran out"):
        run(BUNDLE, "calibrate", cohort(tmp_path / "in", 22, seed=8), copy, alpha=0.05)
    # The others have no loss at all, and would have given every bound and a threshold.
    assert thresholds(copy).patients == 22 and not thresholds(copy).bounds and thresholds(copy).triage.refusal


def test_slices_without_a_patient_set_no_threshold_and_count_as_runs_in_a_batch(run, good, copy, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(24):
        if number % 8 == 0:
            image, label = blob((24, 24), rng)
        files = {"image": image + rng.normal(0, 0.02, image.shape), "label": label, "prediction": label}
        rows.append(
            {name: save(tmp_path / f"in/{name}{number}.nii", array[..., None]) for name, array in files.items()}
        )
    data = write_table(tmp_path / "in", rows)
    with pytest.raises(SystemExit, match="slices of one patient.*patient_id"):
        run(BUNDLE, "calibrate", data, copy)
    assert "of 3 patients" in (run(BUNDLE, "infer", data, tmp_path / "out", ckpt_dir=good) / "report.html").read_text()


def test_copies_of_the_references_set_no_threshold(run, copy, tmp_path):
    data = cohort(tmp_path / "in", 20, seed=10)
    assert not take_inventory(data).problems
    for path in data.glob("label*"):
        shutil.copy(path, data / path.name.replace("label", "prediction"))
    assert "equals its reference" in take_inventory(data).problems[0]
    with pytest.raises(SystemExit, match="equals its reference"):
        run(BUNDLE, "calibrate", data, copy)


def test_some_copies_of_the_references_are_named_with_the_promises(run, copy, tmp_path):
    data = cohort(tmp_path / "in", 20, seed=10, moved=1)
    assert not take_inventory(data).notes
    for number in range(4):
        shutil.copy(data / f"prediction{number}.nii", data / f"label{number}.nii")
    (doubt,) = take_inventory(data).notes
    assert "every voxel in 4 of 20 labelled cases" in doubt
    run(BUNDLE, "calibrate", data, copy)
    out = run(BUNDLE, "infer", cohort(tmp_path / "new", 1, seed=1), tmp_path / "out", ckpt_dir=copy)
    assert doubt in (out / "report.html").read_text()


@pytest.mark.parametrize("columns", [["image", "label", "prediction"], ["label", "prediction"]])
def test_rows_for_several_readers_of_a_scan_are_one_patient(run, tmp_path, columns):
    data = cohort(tmp_path / "in", 22, seed=11, moved=1, splits=["val"] * 12 + ["calibration"] * 10)
    edit(data, lambda rows: pd.concat([rows, rows[12:]])[[*columns, "split"]].assign(case_id=range(32)))
    out = run(BUNDLE, "all", data, tmp_path / "out")
    assert (thresholds(out).patients, thresholds(out).cases) == (10, 20)
    assert set(table(out)["decision"]) == {"review"}  # 20 patients would be enough to accept


def test_empty_masks_without_an_image_are_not_taken_for_one_scan(run, tmp_path):
    """They are the worst cases, which must neither be left out as seen before, nor weigh as one."""
    data = cohort(tmp_path / "in", 32, seed=12, moved=1, splits=["val"] * 12 + ["calibration"] * 20)
    for number in (0, 29, 30, 31):
        save(data / f"prediction{number}.nii", np.zeros((24, 24, 1), np.uint8))
    out = run(BUNDLE, "all", edit(data, lambda rows: rows.drop(columns="image")), tmp_path / "out")
    assert thresholds(out).patients == 20


def test_a_second_visit_of_a_fitted_patient_sets_no_threshold(run, copy, tmp_path):
    data = cohort(tmp_path / "in", 24, seed=9)
    edit(data, lambda rows: rows.assign(patient_id=["p0-0", "p0-11", *rows["patient_id"][2:]]))
    assert thresholds(run(BUNDLE, "calibrate", data, copy)).patients == 22
    assert "p0-11" not in (copy / "models/uqmed.json").read_text()


def test_settings_of_calibration_are_refused_elsewhere_unless_they_are_the_models(run, good, tmp_path):
    data = cohort(tmp_path / "in", 2, seed=10)
    for stage in ("infer", "evaluate"):
        with pytest.raises(SystemExit, match="--alpha 0.05 takes effect only in the stage calibrate"):
            run(BUNDLE, stage, data, tmp_path / stage, ckpt_dir=good, alpha=0.05)
    out = run(BUNDLE, "evaluate", data, tmp_path / "out", ckpt_dir=good, failure_threshold=0.6)
    client = MlflowClient(run.store)
    runs = client.search_runs([client.get_experiment_by_name("uqmed").experiment_id], f"params.output_dir = '{out}'")
    assert runs[0].data.params["alpha"] == "0.2"


def test_label_values_with_gaps_do_not_flatter_dice(run, tmp_path):
    rng, rows, dice = np.random.default_rng(0), [], []
    for number in range(6):
        image, label = blob((16, 16), rng)
        mask = np.roll(label, 2, axis=0)
        files = {"image": image, "label": 17 * label, "prediction": 17 * mask}
        rows.append(
            {name: save(tmp_path / f"in/{name}{number}.nii", array[..., None]) for name, array in files.items()}
        )
        dice.append((mask & label).sum() / label.sum())
    splits = ["val", "val", "calibration", "test", "test", "test"]
    data = write_table(tmp_path / "in", [row | {"split": split} for row, split in zip(rows, splits, strict=True)])
    assert metrics(run(BUNDLE, "all", data, tmp_path / "out", max_epochs=1))["dice"] == pytest.approx(np.mean(dice[3:]))
