"""The model that a job logs, as MLflow's users load it."""

import json
import re
import shutil
import socket
import sys
from types import SimpleNamespace
from unittest.mock import patch

import mlflow
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from mlflow.pyfunc.scoring_server import invocations

import uqmed
from tests.cohorts import table, write_table
from tests.test_docs import blocks
from tests.tracking.models import STORED, assert_same_rows, files_of, load, only_run, uri_of, write_patients
from tests.wrapping.bundles import FORMS, forget_scripts, write_bundle
from uqmed.bundle_folders import BUNDLES
from uqmed.cli import main
from uqmed.cli.run import parse_settings
from uqmed.workflow.packing import objects_in, paths_in
from uqmed.workflow.run_names import run_name

MRI = "mri_t1_t2_bayescap"
STEP = "from monai.transforms import ScaleIntensityd\nclass Flipped(ScaleIntensityd):\n    def __call__(self, data):\n"
STEP += "        return super().__call__({'image': -data['image']})\n"


@pytest.fixture(scope="module")
def logged(run, tmp_path_factory):
    """A model of stored masks with a fold, whose output folder is gone."""
    folder = tmp_path_factory.mktemp("logged")
    inputs = write_patients(folder / "Xanthippe", 24)
    with patch("socket.socket.connect") as connect, patch("mlflow.models.infer_pip_requirements") as infer:
        run(STORED, "all", folder / "Xanthippe", folder / "run", experiment="logged", alpha=0.2, note="For Quorvath")
    assert not (connect.called or infer.called)
    digest = table(folder / "run")["model"][0]
    shutil.rmtree(folder / "run")
    return SimpleNamespace(run=only_run(run.store, "logged"), data=folder / "Xanthippe", inputs=inputs, digest=digest)


def test_a_loaded_model_gives_the_rows_of_infer(logged, run, tmp_path, monkeypatch):
    inputs = logged.inputs[:4].copy()
    inputs.loc[3, "image"] = str(tmp_path / "absent.nii")
    with pytest.raises(SystemExit, match="does not exist"):
        run(STORED, "infer", write_table(tmp_path / "new", inputs), tmp_path / "out", ckpt_dir=uri_of(logged.run))
    model = load(uri_of(logged.run), run.store, monkeypatch)

    assert_same_rows(predicted := model.predict(inputs), table(tmp_path / "out"))
    assert predicted["status"].tolist() == ["ok"] * 3 + ["error"] and set(predicted["model"]) == {logged.digest}
    structures = model.predict(inputs, params={"table": "structures"})
    assert_same_rows(structures, pd.read_csv(tmp_path / "out/structures.csv"))
    assert json.dumps(predicted.to_dict("records"), allow_nan=False)
    assert model.predict(inputs[:0]).empty
    with pytest.raises(uqmed.InputError, match="Row 2 names no file"):
        model.predict(pd.DataFrame({"image": ["a.nii", ""], "prediction": ["b.nii", " "]}))


def test_the_run_says_what_went_in_and_what_came_out(logged, run):
    found, client = logged.run, MlflowClient(run.store)
    assert found.info.run_name == "all alpha=0.2 on Xanthippe (stored_predictions)"
    own = {"task": "segmentation", "method": "as_stored", "structures": "shell, core", "model": logged.digest}
    model = client.get_logged_model(found.outputs.model_outputs[0].model_id)
    assert own.items() <= found.data.params.items() and (own | {"alpha": "0.2"}).items() <= model.params.items()
    assert not {"auto", "None"} & set(found.data.params.values()) and "method.2" not in found.data.params
    counts = {one.dataset.name: json.loads(one.dataset.profile)["patients"] for one in found.inputs.dataset_inputs}
    assert counts == {"Xanthippe validation": 5, "Xanthippe calibration": 19}
    (dice,) = (metric for metric in model.metrics if metric.key == "dice")
    assert (dice.value, dice.dataset_name) == (found.data.metrics["dice"], "Xanthippe calibration")
    assert len(model.metrics) < 15 and "at most 20% of a structure" in model.tags["mlflow.note.content"]
    files = {file.path for file in client.list_artifacts(found.info.run_id)}
    assert {"calibration_quality.png", "calibration_losses.png"} <= files
    structures = client.load_table(found.info.experiment_id, "by_structure.json").set_index("structure")
    assert structures["dice"]["core"] == pytest.approx(found.data.metrics["dice_core"], abs=1e-3)


def test_the_model_holds_no_id_path_or_pickled_code(logged, run, tmp_path):
    files = files_of(logged.run, run.store, tmp_path / "got")
    for secret in ("Quorvath", "MRN77", str(tmp_path.parent), str(BUNDLES)):
        assert [name for name, content in files.items() if secret.encode() in content] == []
    assert not [name for name in files if name.endswith(".pkl")] and b"uqmed==" in files["requirements.txt"]


def test_a_registered_model_is_evaluated_by_alias_and_gets_the_figures(logged, run, tmp_path, monkeypatch):
    client, model_id = MlflowClient(run.store), logged.run.outputs.model_outputs[0].model_id
    client.create_registered_model("head_neck")
    source = client.get_logged_model(model_id).artifact_location
    client.set_registered_model_alias("head_neck", "champion", client.create_model_version("head_neck", source).version)
    data = write_table(tmp_path / "other", pd.read_csv(logged.data / "dataset.csv")[:3])
    given = parse_settings(["--ckpt_dir", "models:/head_neck@champion"])
    run(STORED, "evaluate", data, tmp_path / "out", experiment="by alias", **given, split="all")

    found = only_run(run.store, "by alias")
    assert found.info.run_name == f"evaluate {logged.digest} split=all on other (stored_predictions)"
    assert [one.model_id for one in found.inputs.model_inputs] == [model_id] and not found.outputs.model_outputs
    measured = {one.dataset_name: one.value for one in client.get_logged_model(model_id).metrics if one.key == "dice"}
    assert measured["other evaluation"] == found.data.metrics["dice"]
    assert "models:/head_neck@champion" in (tmp_path / "out/report.html").read_text()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)
    names = {"images": logged.inputs["image"][:2], "masks": logged.inputs["prediction"][:2]}
    exec(blocks("mlflow.md", "python")[0], names)
    assert len(names["cases"]) == 2 and len(names["structures"]) == 4

    request = json.loads(re.search(r"-d '(.*)'", blocks("mlflow.md", "bash")[-1])[1])
    request["dataframe_records"][0] = {name: logged.inputs[name][0] for name in request["dataframe_records"][0]}
    model = mlflow.pyfunc.load_model("models:/head_neck@champion")
    answer = invocations(json.dumps(request), "application/json", model, model.metadata.get_input_schema())
    (row,) = json.loads(answer.response)["predictions"]
    assert row["uncertainty"] == pytest.approx(names["cases"]["uncertainty"][0])
    with pytest.raises(mlflow.MlflowException, match="Choose from"):  # the only kind whose message a caller gets
        invocations(json.dumps(request | {"params": {"table": "x"}}), "application/json", model, None)
    client.delete_registered_model("head_neck")


def test_the_same_data_has_the_same_digest_anywhere_until_a_file_changes(logged, run, tmp_path):
    rows, digests = pd.read_csv(logged.data / "dataset.csv")[:2], []
    moved = rows.assign(image=[shutil.copy(path, tmp_path / f"{n}.nii") for n, path in enumerate(rows["image"])])
    for number, cases in enumerate((rows, moved[::-1], rows.assign(prediction=rows["prediction"][::-1].tolist()))):
        options = {"ckpt_dir": uri_of(logged.run), "experiment": f"digest {number}"}
        run(STORED, "infer", write_table(tmp_path / str(number), cases), tmp_path / f"out{number}", **options)
        digests.append(only_run(run.store, f"digest {number}").inputs.dataset_inputs[0].dataset.digest)
    assert digests[0] == digests[1] != digests[2]


def test_a_model_that_cannot_be_fetched_gets_a_message(logged, run, tmp_path, monkeypatch):
    def refusal(uri, **settings):
        with pytest.raises(SystemExit) as stop:
            run(STORED, "infer", logged.data, tmp_path / "out", ckpt_dir=uri, **settings)
        return str(stop.value)

    for uri in ("models:/nobody/1", "models:/nobody@champion", "models:/m-0", "runs:/0/model"):
        assert "has no model" in refusal(uri)
    for uri in ("models:/", f"runs:/{logged.run.info.run_id}/report.html"):
        assert "names no model" in refusal(uri)
    assert "--tracking_uri" in refusal("models:/blobs/1", tracking_uri=None) and not (tmp_path / "out").exists()
    with pytest.raises(uqmed.InputError, match="MLFLOW_TRACKING_URI"):
        uqmed.Pipeline("models:/blobs/1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        message = refusal("models:/blobs/1", tracking_uri=f"http://ann:hunter2@127.0.0.1:{deaf.getsockname()[1]}")
    assert "ConnectionRefusedError" in message and "hunter2" not in message


def test_with_a_dead_server_the_model_is_in_the_output_folder_and_moves_with_it(
    logged, run, output_dir, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run(STORED, "all", logged.data, output_dir, tracking_uri=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{output_dir}/mlflow.db")
    found = only_run(store, "uqmed")
    mlflow.register_model(uri_of(found), "blobs")
    moved = output_dir.rename(tmp_path / "moved")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{moved}/mlflow.db")
    first = logged.inputs.iloc[0]
    result = uqmed.Pipeline("models:/blobs/1")(first["image"], prediction=first["prediction"])
    assert result.structures["structure"].tolist() == ["shell", "core"]
    assert load("models:/blobs/1", store, monkeypatch).predict(logged.inputs[:1])["status"][0] == "ok"


def test_a_copied_bundle_brings_its_code_and_overlay_and_none_of_its_data(
    run, mri_run, mri_data, tmp_path, monkeypatch
):
    bundle = shutil.copytree(BUNDLES / MRI, tmp_path / "copy")
    (bundle / "scripts").mkdir()
    (bundle / "scripts/steps.py").write_text(STEP)
    (bundle / "configs/datalist.json").write_text('["Quorvath"]')
    with (bundle / "configs/train.yaml").open("a") as config:
        config.write("# For Quorvath\npatients: /data/Quorvath\n")
    steps = yaml.safe_load((bundle / "configs/inference.yaml").read_text())["preprocessing"]
    steps["transforms"].append({"_target_": "scripts.steps.Flipped", "keys": "image"})
    (overlay := tmp_path / "overlay.yaml").write_text(yaml.safe_dump({"preprocessing": steps}))
    out = run(bundle, "calibrate", mri_data / "labelled", bundle / "run", overlay, ckpt_dir=mri_run, experiment="copy")
    paths = sorted(map(str, (mri_data / "new").glob("*.nii*")))[:2]
    new = write_table(tmp_path / "new", {"image": paths})
    expected = table(run(bundle, "infer", new, tmp_path / "out", overlay, ckpt_dir=out))
    shutil.rmtree(bundle)
    forget_scripts(bundle)

    found = only_run(run.store, "copy")
    assert_same_rows(load(uri_of(found), run.store, monkeypatch).predict(pd.DataFrame({"image": paths})), expected)
    assert not [name for name, text in files_of(found, run.store, tmp_path / "got").items() if b"Quorvath" in text]
    with pytest.raises(SystemExit, match="another preprocessing than this bundle's"):
        run(MRI, "infer", new, tmp_path / "stock", ckpt_dir=uri_of(found))
    assert_same_rows(table(run(tmp_path / "got", "infer", new, tmp_path / "own")).drop(columns="folder"), expected)


def test_a_wrapped_bundle_brings_the_originals_code_and_none_of_its_data(run, tmp_path, monkeypatch):
    form = FORMS["softmax inside, not inverted"] | {"config": {"data": [{"image": "/data/Quorvath.nii"}]}}
    theirs, ours = write_bundle(tmp_path / "theirs", form), tmp_path / "ours"
    (theirs / "configs/datalist.json").write_text('["Quorvath"]')
    inputs = write_patients(tmp_path / "data", 8, classes=2)[["image"]][:2]
    assert main(["wrap", str(theirs), str(ours)]) == 0
    options = {"stages": ["fit", "calibrate"], "max_epochs": 1, "alpha": 0.3, "experiment": "wrapped"}
    out = run(ours, "all", tmp_path / "data", tmp_path / "run", **options)
    expected = table(run(ours, "infer", write_table(tmp_path / "new", inputs), tmp_path / "out", ckpt_dir=out))
    for folder in (theirs, ours, out):
        shutil.rmtree(folder)

    found = only_run(run.store, "wrapped")
    assert_same_rows(load(uri_of(found), run.store, monkeypatch).predict(inputs), expected)
    assert str(ours) not in sys.modules["scripts.nets"].__file__
    files = files_of(found, run.store, tmp_path / "got")
    assert not [name for name, text in files.items() if b"Quorvath" in text or b"/somewhere" in text]


def test_items_that_cannot_be_handed_on_are_found(tmp_path):
    config = {"own": f"$@bundle_root + '{tmp_path}'", "atlas": {"file": str(tmp_path)}, "lut": f"$open('{tmp_path}')"}
    assert paths_in(config, None) == ["atlas", "lut"] and objects_in(config | {"net": [object()]}) == ["net"]


def test_a_runs_name_starts_with_what_tells_it_apart_and_shows_no_path():
    changed = {"width": 8, "seed": 1, "alpha": 0.2, "method": "vvl", "atlas": "a/b.nii", "output_dir": "smith"}
    assert run_name("train+fit", "", changed, "b") == "train+fit method=vvl alpha=0.2 seed=1 … (b)"
