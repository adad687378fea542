import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from tests.cohorts import blob, metrics, read_map, save, table, write_table
from uqmed.model.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

BUNDLE = "stored_predictions"
AFFINE = np.array([[0, -2, 0, 9], [1, 0, 0, 5], [0, 0, 1.5, 0], [0, 0, 0, 1]])


def write_cases(folder, kind, count=24):
    rng, rows, predictions = np.random.default_rng(0), [], {}
    for number in range(count):
        image, label = blob((14, 12, 10), rng, classes=3)
        smooth = ndimage.gaussian_filter(image, 0.8)
        probabilities = np.exp(-8 * np.square(smooth - np.arange(3)[:, None, None, None]))
        probabilities = (probabilities / probabilities.sum(0)).astype(np.float32)
        prediction, path = probabilities.argmax(0).astype(np.uint8), folder / f"out/{number}.nii.gz"
        if kind == "image":
            label, prediction = ndimage.gaussian_filter(label.astype(np.float32), 0.8), smooth
        save(path, np.moveaxis(probabilities, 0, -1) if kind == "probabilities" else prediction, AFFINE)
        if kind == "npz":
            np.savez_compressed(path := folder / f"out/{number}.npz", probabilities=probabilities.transpose(0, 3, 2, 1))
            path.with_suffix(".pkl").write_text("never opened")
        files = {
            name: save(folder / f"{name}/{number}.nii", array, AFFINE)
            for name, array in (("image", image), ("label", label))
        }
        rows.append({"case_id": f"c{number}", "prediction": path, **files})
        predictions[f"c{number}"] = prediction
    write_table(folder, rows)
    return rows, predictions


@pytest.mark.parametrize("kind", ["labels", "probabilities", "npz", "image"])
def test_stored_predictions_get_bounds_and_stay_as_they_are(run, tmp_path, kind):
    _, predictions = write_cases(tmp_path / "in", kind)
    out = run(BUNDLE, "all", tmp_path / "in", tmp_path / "out", max_epochs=2, roi_size=8, save_images=True)
    settings = ModelFolder.read(out / "models").manifest.settings
    assert settings["predictions"] == kind.replace("npz", "probabilities") and settings["spatial_dims"] == 3
    assert len(table(out)) == 19 and "each patient left out" in (out / "report.html").read_text()
    for case_id in table(out)["case_id"]:
        assert np.array_equal(read_map(out, case_id, "prediction"), predictions[case_id])
    assert all(value <= 0.1 for name, value in metrics(out).items() if name.startswith("loss_"))
    if kind != "image":
        row = pd.read_csv(out / "structures.csv").query("structure == 2").iloc[0]
        assert row["volume"] == pytest.approx(3 * (predictions[row["case_id"]] == 2).sum())
        assert set(table(out)["volume_unit"]) == {"mm3"}
        assert read_map(out, row["case_id"], "upper").shape == (14, 12, 10, 2)


def test_predictions_that_cannot_be_trusted_are_refused_by_name(run, tmp_path):
    rows, _ = write_cases(tmp_path / "in", "npz", count=8)
    run(BUNDLE, "fit", tmp_path / "in", tmp_path / "out", max_epochs=1)
    good = np.load(rows[0]["prediction"])["probabilities"]
    np.savez(rows[1]["prediction"], probabilities=np.array([pickle], dtype=object).astype(str).astype(object))
    np.savez(rows[2]["prediction"], softmax=good[:, 1:])
    np.savez(rows[3]["prediction"], probabilities=good[::-1, ::-1])
    rows[4]["prediction"] = save(tmp_path / "in/moved.nii", good.T, AFFINE @ np.diag([1.1, 1, 1, 1]))
    rows[5]["prediction"] = save(tmp_path / "in/logits.nii", np.log(good.T + 1e-6), AFFINE)
    rows[6]["prediction"] = None
    with pytest.raises(SystemExit):
        run(BUNDLE, "infer", write_table(tmp_path / "in", rows), tmp_path / "out")
    causes = [
        "not calibrated",
        "never loaded",
        "cropped",
        "does not agree",
        "another grid",
        "add up to 1",
        "column prediction",
    ]
    for cause, message in zip(causes, table(tmp_path / "out")["message"], strict=False):
        assert cause in message


def test_an_npz_is_oriented_by_its_label_map_or_doubted(run, tmp_path):
    rows, predictions = write_cases(tmp_path / "in", "npz", count=8)
    run(BUNDLE, "fit", tmp_path / "in", tmp_path / "out", max_epochs=1)
    stored = [np.load(row["prediction"])["probabilities"] for row in rows]
    np.savez(rows[0]["prediction"], probabilities=stored[0][..., ::-1])
    np.savez(rows[1]["prediction"], probabilities=stored[1][:, ::-1, ::-1].swapaxes(2, 3))
    (tmp_path / "in/out/2.nii.gz").unlink()
    symmetric = stored[3] + stored[3][..., ::-1]
    symmetric[0, 0, 0, 0] += 0.01
    np.savez(rows[3]["prediction"], probabilities=symmetric / 2)
    save(tmp_path / "in/out/3.nii.gz", symmetric.argmax(0).T.astype(np.uint8), AFFINE)
    edited = predictions["c4"].copy()
    edited.flat[np.flatnonzero(edited)[::20]] = 0
    save(tmp_path / "in/out/4.nii.gz", edited, AFFINE)

    cases = table(run(BUNDLE, "infer", write_table(tmp_path / "in", rows[:5]), tmp_path / "out")).set_index("case_id")
    for case_id in ("c0", "c1"):
        assert np.array_equal(read_map(tmp_path / "out", case_id, "prediction"), predictions[case_id])
        assert "file" not in str(cases["message"][case_id])
    for case_id, doubt in {"c2": "no label map", "c3": "several orientations", "c4": "differs from"}.items():
        assert doubt in cases["message"][case_id] and doubt in cases["reason"][case_id]


def test_there_is_nothing_to_train(run, tmp_path):
    with pytest.raises(SystemExit, match="trains no network"):
        run(BUNDLE, "train", tmp_path, tmp_path / "out")


def test_workers_give_the_calibration_rows_and_maps_of_one_process(run, tmp_path):
    rows, _ = write_cases(tmp_path / "in", "labels", count=9)
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    for out, workers in ((alone, 0), (shared, 2)):
        run(BUNDLE, "all", tmp_path / "in", out, alpha=0.3, num_workers=workers)
    rows[4]["prediction"].write_text("cut off")
    for out, workers in ((alone, 0), (shared, 2)):
        with pytest.raises(SystemExit, match="c4"):
            run(BUNDLE, "infer", tmp_path / "in", out, num_workers=workers)
    for name in ("cases.csv", "structures.csv", "evaluation_cases.csv", "models/calibration.json"):
        assert (shared / name).read_text() == (alone / name).read_text()
    assert np.array_equal(read_map(shared, "c8", "uncertainty"), read_map(alone, "c8", "uncertainty"))
    assert (shared / "report.html").stat().st_size == pytest.approx((alone / "report.html").stat().st_size, rel=0.01)
