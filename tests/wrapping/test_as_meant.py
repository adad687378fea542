"""A wrapped network gets what it always got, and gives the masks that its authors meant."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.transforms import NormalizeIntensityd
from scipy import ndimage

from tests.cohorts import blob, read_map, save, write_table
from tests.io.makers import make_affine, write_dicom_series
from tests.wrapping.bundles import ARGMAX, INVERT, LOAD, MERGE, WINDOWS, on, run_with_monai, step, unet, write_bundle
from tests.wrapping.test_wrap import AFFINE, CLASSIFIER
from uqmed.cli import main
from uqmed.data import Case
from uqmed.regrid import Regrid
from uqmed.workflow.opening import open_job

pytestmark = [
    pytest.mark.filterwarnings("ignore:monai.transforms.spatial"),
    pytest.mark.usefixtures("without_figures", "without_mlflow"),
]

SOFTMAX = step("Activationsd", "pred", softmax=True)
RESAMPLE = [step("Orientationd", axcodes="RAS"), step("Spacingd", pixdim=[1.5, 1.5, 1.5], mode="bilinear")]
ZOO = {
    "brats": {
        "network_def": unet(3, 4, 3),
        "before": [LOAD[0], step("NormalizeIntensityd", nonzero=True, channel_wise=True)],
        "after": [
            step("Activationsd", "pred", sigmoid=True),
            INVERT,
            step("AsDiscreted", "pred", threshold=0.5),
            step("Lambdad", "pred", func=MERGE),
        ],
    },
    "whole body": {
        "network_def": unet(3, 1, 5),
        "before": [
            *(LOAD[0], step("EnsureTyped"), LOAD[1], *RESAMPLE),
            *(step("NormalizeIntensityd", nonzero=True), step("ScaleIntensityd", minv=-1, maxv=1)),
        ],
        "inferer": WINDOWS | {"mode": "gaussian", "device": "cuda:0"},
        "after": [SOFTMAX, ARGMAX, INVERT | {"nearest_interp": True}],
    },
    "prostate": {
        "network_def": unet(3, 1, 3),
        "before": [*LOAD, *RESAMPLE, step("ScaleIntensityd"), step("NormalizeIntensityd"), step("EnsureTyped")],
        "after": [SOFTMAX, ARGMAX, step("KeepLargestConnectedComponentd", "pred", applied_labels=[1, 2]), INVERT],
    },
}


def wrapped(tmp_path, form, *options):
    assert main(["wrap", str(write_bundle(tmp_path / "theirs", form)), str(tmp_path / "ours"), *options]) == 0
    return tmp_path / "ours"


@pytest.mark.parametrize(("name", "in_slabs"), [*((name, True) for name in ZOO), ("whole body", False)])
def test_the_zoos_forms_give_the_masks_that_their_authors_meant(name, in_slabs, run, tmp_path, monkeypatch):
    if in_slabs:
        monkeypatch.setattr("uqmed.inferers.base._LARGE", 0)
    form, rng, rows = {"inferer": WINDOWS} | ZOO[name], np.random.default_rng(0), []
    for number in range(4):
        image, label = blob((12, 10, 8), rng)
        files = {
            f"image_{k}": save(tmp_path / f"data/{k}/c{number}.nii.gz", 300 + 90 * image**k, AFFINE)
            for k in range(1, form["network_def"]["in_channels"] + 1)
        }
        rows.append({"case_id": f"c{number}", **files, "label": save(tmp_path / f"data/l{number}.nii", label, AFFINE)})
    ours, data = wrapped(tmp_path, form), write_table(tmp_path / "data", rows)
    run(ours, "fit", data, tmp_path / "out", max_epochs=1)
    run(ours, "infer", write_table(data, rows[:1]), tmp_path / "out")

    # As MONAI ran them when they were written, on the CPU, and with labels that stay labels.
    monkeypatch.setattr(NormalizeIntensityd, "inverse", lambda self, data: data)
    meant = form | {"inferer": {key: value for key, value in form["inferer"].items() if key != "device"}}
    if name == "prostate":
        meant["after"] = [*form["after"][:-1], INVERT | {"nearest_interp": True}]
    images = [path for column, path in rows[0].items() if column.startswith("image")]
    run_with_monai(write_bundle(tmp_path / "meant", meant), [images], tmp_path / "expected")
    found = read_map(tmp_path / "out", "c0", "prediction")
    assert np.array_equal(found, nib.load(tmp_path / "expected/c0.nii.gz").get_fdata()) and len(np.unique(found)) > 1


def load(**options):
    return step("LoadImaged", **options)


GREY = "$lambda picture: picture.convert('L')"
READINGS = {
    "rows first": (".png", 1, [load(reader="PILReader", reverse_indexing=False), LOAD[1]]),
    "rows first, whatever reads": (".png", 1, [load(reverse_indexing=False, ensure_channel_first=True)]),
    "converter": (".rgb.png", 1, [load(reader={"_target_": "PILReader", "converter": GREY}), LOAD[1]]),
    "colours last": (".rgb.png", 3, [load(), on("image", "x.permute(2, 0, 1)")]),
    "repeated grey": (".png", 3, [*LOAD, step("RepeatChanneld", repeats=3)]),
    "flat nifti": (".2d.nii", 1, [*LOAD, step("Spacingd", pixdim=[0.7, 0.7])]),
    "canonical": (".nii", 1, [load(as_closest_canonical=True), LOAD[1]]),
    "whole numbers": (".nii", 1, [load(dtype="int16"), on("image", "x[None]")]),
    "meta dict": (".nii", 1, [load(image_only=False), LOAD[1], step("DeleteItemsd", "image_meta_dict")]),
    "lung window": (
        ".nii",
        1,
        [*LOAD, step("ScaleIntensityRanged", a_min=-1000, a_max=0, b_min=0, b_max=1, clip=True)],
    ),
    "dicom": (".dcm", 1, [load(reader="PydicomReader", swap_ij=False, affine_lps_to_ras=False), LOAD[1], RESAMPLE[0]]),
}


def write_image(folder, ending):
    values = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 300, (12, 10, 6)), 1).astype(np.float32)
    if ending == ".dcm":
        write_dicom_series(folder / "series", values.astype(np.int16), make_affine())
        return folder / "series"
    if ending.endswith(".png"):
        values = (values[..., slice(3) if "rgb" in ending else 0] + 128).clip(0, 255).astype(np.uint8)
    return save(folder / f"a{ending}", values[..., 0] if "2d" in ending else values, AFFINE)


def reader_of(bundle):
    return open_job(str(bundle), "infer", device="cpu").get("reader")


def by_monai(before, path):
    transform = ConfigParser({"steps": {"_target_": "Compose", "transforms": before}}).get_parsed_content("steps")
    return transform({"image": path})["image"].as_tensor().float()


@pytest.mark.parametrize("name", READINGS)
def test_the_network_gets_what_its_loader_gave_it(name, tmp_path):
    ending, channels, before = READINGS[name]
    dims, path = 3 if ending in (".nii", ".dcm") else 2, write_image(tmp_path, ending)
    ours = wrapped(tmp_path, {"network_def": unet(dims, channels, 2), "before": before, "after": [ARGMAX]})
    inputs = reader_of(ours).sample(Case("a", "a", (path,)), labelled=False).inputs[0]
    assert torch.equal(inputs if dims == 3 else inputs[..., 0], by_monai(before, path))


@pytest.mark.parametrize("ending", [".nii", ".png"])
def test_itks_reversed_indexing_is_followed_there_and_back(ending, tmp_path):
    pytest.importorskip("itk")
    dims, path = 3 if ending == ".nii" else 2, write_image(tmp_path, ending)
    before = [load(reader="ITKReader", reverse_indexing=True), LOAD[1]]
    ours = wrapped(tmp_path, {"network_def": unet(dims, 1, 2), "before": before, "after": [ARGMAX]})
    sample = reader_of(ours).sample(Case("a", "a", (path,)), labelled=False)
    assert torch.equal(
        sample.inputs[0, 0], sample.image[0, 0].permute(2, 1, 0) if dims == 3 else sample.image[0, 0, ..., None]
    )
    assert torch.equal(Regrid(sample.network_grid, sample.own_grid)(sample.inputs), sample.image)


def test_a_classifier_gets_a_slice_as_it_is_stored(tmp_path):
    before, path = [*LOAD, step("Resized", spatial_size=[32, 32])], write_image(tmp_path, ".2d.nii")
    ours = wrapped(tmp_path, {"network_def": CLASSIFIER, "before": before, "after": [ARGMAX]})
    assert torch.equal(
        reader_of(ours).sample(Case("a", "a", (path,)), labelled=False).inputs[0], by_monai(before, path)
    )


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ([on("pred", "x.argmax(0, keepdim=True)")], "Lambdad. Its result is the prediction"),
        ([ARGMAX, step("MapLabelValued", "pred", orig_labels=[1, 2], target_labels=[7, 1])], "[[7], [1]]"),
        ([ARGMAX, step("SaveImaged", "pred"), on("pred", "x * 0")], "AsDiscreted. Its result"),
    ],
)
def test_the_prediction_is_what_the_bundle_saves(after, words, tmp_path, capsys):
    form = {"network_def": unet(2, 1, 3), "before": LOAD, "after": after}
    theirs = write_bundle(tmp_path / "theirs", form)
    config = json.loads((theirs / "configs/inference.json").read_text())
    del config["postprocessing"]["transforms"][-1]
    (theirs / "configs/inference.json").write_text(json.dumps(config))
    assert main(["wrap", str(theirs), str(tmp_path / "ours"), "--task", "segmentation"]) == 0
    assert words in capsys.readouterr().out


def test_labels_are_scaled_as_in_training_also_through_references(tmp_path):
    theirs = write_bundle(tmp_path / "theirs", {"network_def": unet(2, 1, 1), "before": LOAD, "after": []})
    chain = [step("ShiftIntensityd", ["image", "label"], offset="@offset")]
    (theirs / "configs/train.json").write_text(json.dumps({"offset": 5, "train": chain, "validate": chain}))
    assert main(["wrap", str(theirs), str(tmp_path / "ours"), "--task", "regression"]) == 0
    assert reader_of(tmp_path / "ours").label_preprocessing(torch.zeros(1, 2, 2)).unique().tolist() == [5]
