import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import tifffile
from monai.transforms import LoadImage
from PIL import Image
from scipy import ndimage

import uqmed
from tests.cohorts import metrics, table

pytestmark = pytest.mark.usefixtures("without_mlflow")

BUNDLE = "restoration_bayescap"
QUICK = {"max_epochs": 1, "steps_per_epoch": 4, "width": 4, "patch_size": 24, "batch_size": 4}
SPLITS = ["train"] * 3 + ["val"] * 2 + ["calibration"] * 12 + ["test"] * 2
AFFINE = np.array([[0, -2, 0, 30], [2, 0, 0, -8], [0, 0, 5, 1], [0, 0, 0, 1.0]])


def texture(seed, *shape):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), 2, axes=(0, 1))
    return ((values - values.min()) / np.ptp(values)).astype(np.float32)


def listed(folder, **columns):
    pd.DataFrame(columns).to_csv(folder / "dataset.csv", index=False)
    return folder


def test_super_resolution_trains_on_a_bare_folder_and_writes_finer_maps_in_the_inputs_units(run, tmp_path):
    for folder, count, shape in (("clean", 14, (26, 24, 2)), ("new", 1, (10, 12, 3))):
        (tmp_path / folder).mkdir()
        for seed in range(count):
            nib.save(nib.Nifti1Image(texture(seed, *shape) * 2000 - 1000, AFFINE), tmp_path / folder / f"{seed}.nii")
    run(BUNDLE, "all", tmp_path / "clean", tmp_path / "run", **QUICK)
    run(BUNDLE, "infer", tmp_path / "new", tmp_path / "out", ckpt_dir=tmp_path / "run")

    given, made = nib.load(tmp_path / "new/0.nii"), nib.load(tmp_path / "out/cases/0/prediction.nii.gz")
    assert made.shape == (40, 48, 3)
    assert np.allclose(made.affine @ [1.5, 1.5, 2, 1], AFFINE @ [0, 0, 2, 1])
    assert np.allclose(made.affine @ [37.5, 45.5, 0, 1], AFFINE @ [9, 11, 0, 1])
    assert np.abs(made.get_fdata().reshape(10, 4, 12, 4, 3).mean((1, 3)) - given.get_fdata()).mean() < 60

    pipeline, path = uqmed.Pipeline(tmp_path / "run/models", device="cpu"), tmp_path / "new/0.nii"
    assert np.array_equal(pipeline(given.get_fdata(), affine=AFFINE).prediction, made.get_fdata())
    tensor = pipeline(LoadImage()(path)).prediction
    nib.save(pipeline(given).prediction, tmp_path / "nibabel.nii")
    sitk.WriteImage(pipeline(sitk.ReadImage(path)).prediction, tmp_path / "simpleitk.nii")
    written = tmp_path / "nibabel.nii", tmp_path / "simpleitk.nii", pipeline(path, output_dir=tmp_path / "p").prediction
    for found in (pipeline(path).prediction, nib.Nifti1Image(tensor.numpy(), tensor.affine), *map(nib.load, written)):
        assert np.allclose(found.get_fdata(), made.get_fdata(), atol=1e-2) and np.allclose(found.affine, made.affine)
        assert found.header.get_zooms() == (0.5, 0.5, 5)


def test_inpainting_is_guaranteed_in_the_holes_and_asks_for_a_mask(run, tmp_path):
    names = [f"{seed}.png" for seed in range(len(SPLITS))]
    for seed, name in enumerate(names):
        Image.fromarray((texture(seed, 32, 36, 3) * 255).astype(np.uint8)).save(tmp_path / name)
    data = listed(tmp_path, image=names, split=SPLITS)
    output = run(BUNDLE, "all", data, tmp_path / "run", degradation="inpainting", alpha=0.3, save_images=True, **QUICK)

    def read(folder, name):
        return tifffile.imread(folder / f"{name}.tiff").reshape(-1)

    for row in table(output).itertuples():
        lower, mean, upper, label, std = (
            read(output / row.folder, name) for name in ("lower", "prediction", "upper", "label", "uncertainty")
        )
        holes, inside = mean != label, (lower <= label) & (label <= upper)
        assert 0.1 < holes.mean() < 0.4 and (lower <= mean).all() and (mean <= upper).all()
        assert inside[holes].mean() == pytest.approx(row.foreground_coverage, abs=0.02)
        assert 1 < std.mean() < 100
    assert 0.6 < metrics(output)["foreground_coverage"] < 0.9

    (new := tmp_path / "new").mkdir()
    picture, mask = np.array(Image.open(tmp_path / "0.png")), np.zeros((32, 36), np.uint8)
    picture[10:16, 5:20], mask[10:16, 5:20] = 0, 255
    Image.fromarray(picture).save(new / "a.png")
    with pytest.raises(SystemExit, match="image_2"):
        run(BUNDLE, "infer", new, tmp_path / "out", ckpt_dir=output)
    Image.fromarray(mask).save(new / "mask.png")
    run(BUNDLE, "infer", listed(new, image_1=["a.png"], image_2=["mask.png"]), tmp_path / "out", ckpt_dir=output)
    restored = tifffile.imread(tmp_path / "out/cases/a/prediction.tiff")
    restored = restored if restored.shape[-1] == 3 else np.moveaxis(restored, 0, -1)
    assert np.allclose(restored[mask == 0], picture[mask == 0], atol=1e-3) and restored[mask > 0].mean() > 60

    pipeline = uqmed.Pipeline(output / "models", device="cpu")
    for image, holes in ((picture, mask), (picture, new / "mask.png"), (new / "a.png", mask > 0)):
        assert np.allclose(pipeline(image, mask=holes).prediction, restored, atol=1e-3)
    with pytest.raises(uqmed.InputError, match="Pass mask="):
        pipeline(picture)
    with pytest.raises(uqmed.InputError, match="The mask"):
        pipeline(picture, mask=mask[1:])


def test_a_model_trained_on_pairs_keeps_reading_pairs(run, tmp_path):
    for seed in range(len(SPLITS)):
        clean = texture(seed, 12, 12, 8)
        for name, values in (("blurred", ndimage.uniform_filter(clean, 3)), ("clean", clean)):
            nib.save(nib.Nifti1Image(values, AFFINE), tmp_path / f"{name}{seed}.nii")
    files = {name: [f"{name}{seed}.nii" for seed in range(len(SPLITS))] for name in ("blurred", "clean")}
    data = listed(tmp_path, image=files["blurred"], label=files["clean"], split=SPLITS)
    settings = QUICK | {"degradation": "motion_blur", "paired": True, "spatial_dims": 3, "patch_size": 8}
    output = run(BUNDLE, "all", data, tmp_path / "run", stages=["train", "fit", "calibrate"], **settings)
    run(BUNDLE, "evaluate", data, output, save_images=True)
    assert np.allclose(nib.load(output / "cases/blurred18/label.nii.gz").get_fdata(), clean, atol=1e-5)


def test_an_unknown_degradation_lists_the_known_ones(run, tmp_path):
    with pytest.raises(SystemExit, match="motion_blur"):
        run(BUNDLE, "train", tmp_path, tmp_path / "run", degradation="rain")
