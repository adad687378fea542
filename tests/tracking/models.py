"""Small patients with stored masks, and reading back the models that their jobs log."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from mlflow import MlflowClient

from tests.cohorts import blob, save, write_table

STORED = "stored_predictions"


def write_patients(folder, count, classes=3):
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        image, label = blob((14, 12, 10), rng, classes)
        maps = {"image": image, "label": label, "prediction": np.roll(label, rng.integers(2), 0)}
        maps["prediction_0"] = np.roll(label, rng.integers(2), 1)
        files = {name: str(save(folder / f"{name}/Quorvath{number}.nii", values)) for name, values in maps.items()}
        rows.append(files | {"patient_id": f"MRN77{number}"})
    (folder / "labels.json").write_text(json.dumps(dict(zip("12", ["shell", "core"][: classes - 1], strict=False))))
    write_table(folder, rows)
    return pd.DataFrame(rows).drop(columns="label")


def only_run(store, experiment):
    client = MlflowClient(store)
    (found,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client.get_run(found.info.run_id)


def uri_of(found):
    return f"runs:/{found.info.run_id}/model"


def load(uri, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    return mlflow.pyfunc.load_model(uri, model_config={"device": "cpu"})


def files_of(found, store, folder):
    model = MlflowClient(store).get_logged_model(found.outputs.model_outputs[0].model_id)
    Path(mlflow.artifacts.download_artifacts(model.artifact_location, dst_path=f"{folder}.partial")).rename(folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_rows(predicted, written):
    """``written`` has been through a file, which keeps seven digits and does not tell empty text from none."""
    written = written.drop(columns="folder", errors="ignore")
    assert sorted(predicted) == sorted(written) and len(written)
    for name, cells in written.items():
        if cells.dtype.kind == "f" and cells.notna().any():
            assert np.allclose(predicted[name].astype(float), cells, rtol=1e-6, equal_nan=True), name
        else:
            assert predicted[name].astype(object).fillna("").tolist() == cells.fillna("").tolist(), name
