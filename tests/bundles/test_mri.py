import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from mlflow import MlflowClient

from tests.cohorts import metrics, read_map, save, table, write_table
from uqmed.bundle_folders import BUNDLES
from uqmed.model.folder import ModelFolder
from uqmed.networks import TranslationNet
from uqmed.transforms import ScaleTissue
from uqmed.workflow.opening import open_job
from uqmed.workflow.stages import settle_auto_settings

BUNDLE = "mri_t1_t2_bayescap"


def a_scan(mri_data):
    return nib.load(sorted((mri_data / "new").glob("*.nii.gz"))[0])


def test_all_stages_leave_a_model_metrics_a_table_and_a_report(mri_run):
    assert {"model.pt", "uncertainty.pt", "calibration.json", "uqmed.json"} <= {
        p.name for p in (mri_run / "models").iterdir()
    }
    assert {"psnr", "ssim", "foreground_z2", "patient_correlation", "failure_mean_std_auroc"} <= metrics(mri_run).keys()
    assert list(table(mri_run))[:9] == [
        *("case_id", "patient_id", "status", "message", "uncertainty"),
        *("expected_quality", "shift_p", "decision", "reason"),
    ]
    assert "On average over new patients" in (mri_run / "report.html").read_text()


def test_the_written_maps_give_the_reported_figures(mri_run):
    for row in table(mri_run).itertuples():
        lower, mean, upper, label = (
            read_map(mri_run, row.case_id, name) for name in ("lower", "prediction", "upper", "label")
        )
        assert (lower <= mean).all() and (mean <= upper).all()
        assert -10 * np.log10(np.square(mean - label).mean()) == pytest.approx(row.psnr, abs=1e-3)
        assert ((lower <= label) & (label <= upper)).mean() == pytest.approx(row.coverage, abs=1e-6)


def test_mlflow_holds_the_settings_curves_metrics_and_report(run, mri_run):
    client = MlflowClient(run.store)
    runs = client.search_runs([client.get_experiment_by_name("uqmed").experiment_id])
    (found,) = [one for one in runs if one.data.params.get("output_dir") == str(mri_run)]
    assert found.info.status == "FINISHED"
    assert {"seed": "0", "max_epochs": "2", "alpha": "0.1"}.items() <= found.data.params.items()
    assert metrics(mri_run).items() <= found.data.metrics.items()
    assert len(client.get_metric_history(found.info.run_id, "fit/loss")) == 2
    assert {"report.html", "reliability.png"} <= {file.path for file in client.list_artifacts(found.info.run_id)}


def test_the_prediction_is_the_frozen_networks_output_bit_for_bit(run, mri_run, mri_data, tmp_path):
    scan = nib.as_closest_canonical(a_scan(mri_data))
    values = scan.get_fdata(dtype=np.float32)
    save(tmp_path / "in/scan.nii.gz", values, scan.affine)
    run(BUNDLE, "infer", tmp_path / "in", tmp_path / "out", ckpt_dir=mri_run / "models")
    network = TranslationNet(2, 1, width=4).eval()
    network.load_state_dict(torch.load(mri_run / "models/model.pt", weights_only=True))
    with torch.no_grad():
        expected = network(ScaleTissue(0.5)(values[None])[None, ..., 0].contiguous())[0, 0].numpy()
    assert np.array_equal(read_map(tmp_path / "out", "scan", "prediction")[..., 0], expected)


def test_format_orientation_spacing_and_intensity_scale_change_nothing(run, mri_run, mri_data, tmp_path):
    scan = a_scan(mri_data)
    fine = np.kron(scan.get_fdata(), np.ones((2, 3, 3)))[3:-4, 5:] * [0.9, 1, 1.1]
    image = nib.Nifti1Image(fine.astype(np.float32), scan.affine @ np.diag([1 / 2, 1 / 3, 1, 1]))
    turned = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    save(tmp_path / "in/plain.nii.gz", image.get_fdata(), image.affine)
    save(tmp_path / "in/turned.nii", turned.get_fdata() * 37.5, turned.affine)
    sitk.WriteImage(sitk.ReadImage(tmp_path / "in/turned.nii"), tmp_path / "in/other.nrrd")
    out = run(BUNDLE, "infer", tmp_path / "in", tmp_path / "out", ckpt_dir=mri_run / "models")
    for name in ("prediction", "uncertainty", "upper"):
        maps = {case: nib.load(out / f"cases/{case}/{name}.nii.gz") for case in ("plain", "turned", "other")}
        assert maps["turned"].shape == turned.shape and np.allclose(maps["turned"].affine, turned.affine, atol=1e-4)
        plain, *others = (nib.as_closest_canonical(one).get_fdata() for one in maps.values())
        assert all(np.abs(other - plain).max() < 1e-3 * np.ptp(plain) for other in others)
    assert table(out)["reason"].str.contains("3D bounds carry no guarantee").all()


def test_stages_one_by_one_give_what_all_gives(run, mri_run, mri_data, tmp_path):
    run(BUNDLE, "train", mri_data / "labelled", tmp_path, max_epochs=2, width=4)
    with pytest.raises(SystemExit, match="without uncertainty weights"):
        run(BUNDLE, "evaluate", mri_data / "labelled", tmp_path)
    run(BUNDLE, "fit", mri_data / "labelled", tmp_path, max_epochs=2)
    run(BUNDLE, "calibrate", mri_data / "labelled", tmp_path)
    run(BUNDLE, "all", mri_data / "labelled", tmp_path, "evaluate")
    assert ModelFolder.read(tmp_path / "models").network.keys() == ModelFolder.read(mri_run / "models").network.keys()
    assert metrics(tmp_path)["psnr"] == pytest.approx(metrics(mri_run)["psnr"])


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_whole_volumes_train_in_2d_and_3d_from_a_cache_on_disk(run, tmp_path, spatial_dims):
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(["train", "train", "val", "calibration", "test"]):
        t1 = rng.random((21, 18, 10), np.float32)
        paths = [save(tmp_path / f"in/{kind}{number}.nii", array) for kind, array in (("a", t1), ("b", 1 - t1))]
        rows.append({"image": paths[0].name, "label": paths[1].name, "split": split})
    settings = {"max_epochs": 1, "width": 2, "patch_size": 16, "roi_size": 16, "cache_gb": 0, "save_images": True}
    out = run(
        BUNDLE, "all", write_table(tmp_path / "in", rows), tmp_path / "out", spatial_dims=spatial_dims, **settings
    )
    assert read_map(out, "a4", "uncertainty").shape == (21, 18, 10)
    assert not list((out / "cases/a4").glob("lower*"))
    assert "needs at least 9" in (out / "report.html").read_text()
    assert not list(out.glob(".cache*"))


@pytest.mark.parametrize(("pixdim", "levels", "patch", "knee"), [("auto", 4, 128, 0.3), ([4, 4], 3, 64, 0.05)])
def test_depth_patches_and_loss_follow_the_image_and_patches_show_the_head(tmp_path, pixdim, levels, patch, knee):
    head = np.zeros((240, 240, 1), np.float32)
    head[100:200, 60:160] = 1
    rows = [
        {
            "image": save(tmp_path / f"{split}.nii", head + np.eye(240)[..., None] * place / 1e3, np.eye(4)).name,
            "split": split,
        }
        for place, split in enumerate(["train", "val", "calibration"])
    ]
    data = write_table(tmp_path, [row | {"label": row["image"]} for row in rows])
    job = open_job(BUNDLE, "train", dataset_dir=str(data), output_dir=str(tmp_path / "out"), pixdim=pixdim)
    settle_auto_settings(job)
    assert job.network_settings["levels"] == levels and job.get("train::loss").beta == knee
    for _ in range(5):
        (batch,) = job.get("train::dataloader")
        assert batch["image"].shape == (1, 1, patch, patch) and batch["image"].max() > 0.4


def test_the_papers_preset_fits_the_papers_cap(run, mri_run, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        {"image": save(tmp_path / f"{split}.nii", rng.random((8, 8, 1), np.float32)).name, "split": split}
        for split in ("train", "val", "calibration")
    ]
    data = write_table(tmp_path, [row | {"label": row["image"]} for row in rows])
    out = run(BUNDLE, "fit", data, tmp_path / "out", "paper", ckpt_dir=mri_run / "models", max_epochs=1, patch_size=8)
    weights = ModelFolder.read(out / "models").uncertainty
    assert sum(tensor.numel() for tensor in weights.values()) > 2_568_920


def test_a_site_recalibrates_without_the_images_that_the_model_was_fitted_on(run, mri_run, mri_data, tmp_path, capsys):
    run(BUNDLE, "calibrate", mri_data / "labelled", tmp_path, ckpt_dir=mri_run / "models", split="all", alpha="2e-1")
    before, after = (ModelFolder.read(folder / "models") for folder in (mri_run, tmp_path))
    assert after.digest == before.digest and after.calibration.scales == before.calibration.scales
    assert after.calibration.thresholds.guarantee.alpha == 0.2
    assert after.calibration.thresholds.patients == 70 - len(before.manifest.fitted_people)
    assert f"fitted on their images: {len(before.manifest.fitted_people)} cases" in capsys.readouterr().out


def test_without_a_split_evaluate_takes_every_new_patient(run, mri_run, mri_data, tmp_path):
    rows = pd.read_csv(mri_data / "labelled/dataset.csv")
    unsplit = rows[["image", "label"]].map(lambda name: mri_data / "labelled" / name)
    out = run(BUNDLE, "evaluate", write_table(tmp_path, unsplit), tmp_path / "out", ckpt_dir=mri_run)
    assert metrics(out)["psnr"] == pytest.approx(metrics(mri_run)["psnr"])
    assert len(table(out)) == (rows["split"] == "test").sum()


@pytest.mark.slow
def test_monais_command_runs_a_copy_from_any_folder_and_connects_nowhere(mri_run, mri_data, tmp_path):
    shutil.copytree(BUNDLES / BUNDLE, tmp_path / "copy")
    shutil.copytree(mri_data / "new", tmp_path / "2024")
    (tmp_path / "2024/broken.nii.gz").write_text("not an image")
    program = (
        "import runpy, sys\n"
        "sys.addaudithook(lambda event, args: event == 'socket.connect' and print('CONNECTS', args[1]))\n"
        "runpy.run_module('monai.bundle', run_name='__main__')"
    )
    arguments = (
        f"run --config_file copy/configs/inference.yaml --dataset_dir 2024 --output_dir out --ckpt_dir {mri_run}"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "Case broken:" in done.stderr and "Traceback" not in done.stderr
    assert "CONNECTS" not in done.stdout and "mlflow ui --backend-store-uri" in done.stdout
    assert table(tmp_path / "out")["status"].value_counts().to_dict() == {"ok": 6, "error": 1}


def test_infer_in_the_folder_of_an_evaluation_keeps_its_results(run, mri_data, mri_run, tmp_path):
    folder = shutil.copytree(mri_run, tmp_path / "run")
    for _ in range(2):
        run("mri_t1_t2_bayescap", "infer", mri_data / "new", folder)
    for name in ("cases.csv", "report.html"):
        assert (folder / f"evaluation_{name}").read_bytes() == (mri_run / name).read_bytes()
