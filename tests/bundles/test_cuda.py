from functools import partial

import numpy as np
import pytest
import torch

import uqmed
from tests.cohorts import blob, metrics, read_map, save, table, write_pictures, write_table
from tests.devices import GPU, needs_gpu, peak_bytes, simulated
from tests.torchrun import torchrun
from tests.wrapping.bundles import ARGMAX, FORMS, INVERT, LOAD, WINDOWS, step, unet, write_bundle
from uqmed.cli import main

pytestmark = [needs_gpu, pytest.mark.usefixtures("without_figures", "without_mlflow")]

SPLITS = {"train": 4, "val": 5, "calibration": 4, "test": 2}
SEGMENTATION = {"filters": [4, 4, 4], "image_size": [16, 16], "batch_size": 2, "learning_rate": 0.02, "sigma": 0.05}
AFFINE = np.array([[0, -1.25, 0, 9], [1, 0, 0, 5], [0, 0, 1.5, 0], [0, 0, 0, 1]])


def write_volumes(folder, classes=2, *, images=1, stored=False):
    """With no ``classes`` the labels are images."""
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(split for split, count in SPLITS.items() for _ in range(count)):
        image, label = blob((14, 12, 8), rng, classes or 2)
        arrays = {f"image_{k + 1}": (image + 2) ** (k + 1) for k in range(images)}
        arrays["label"] = label * images if classes else label + image / 4 + 1
        if stored:
            arrays["prediction"] = np.roll(arrays["label"], number % 3, axis=0)
        files = {name: save(folder / f"{name}/{number}.nii", array, AFFINE) for name, array in arrays.items()}
        rows.append({"case_id": f"c{number}", "split": split, **files})
    return write_table(folder, rows)


def write_classes(folder):
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for number in range(2 * count):
            pixels = rng.integers(0, 100, (12, 10), np.uint8) + 100 * (number % 2)
            save(folder / split / "ab"[number % 2] / f"{split}{number}.png", pixels)
    return folder


pictures = partial(write_pictures, shape=(24, 32), raters=2, splits=SPLITS)


def assert_the_cpu_agrees(run, bundle, data, folder, **settings):
    maps = {} if bundle == "medmnist_vvl" else {"save_images": True}
    settings = {"max_epochs": 1, "alpha": 0.3, "amp": True} | maps | settings
    on_gpu = run(bundle, "all", data, folder / "gpu", device=GPU, **settings)
    on_cpu = run(bundle, "evaluate", data, folder / "cpu", ckpt_dir=on_gpu, **maps)
    assert f"on {GPU}" in (on_gpu / "report.html").read_text()
    assert set(table(on_gpu)["status"]) == {"ok"}
    assert metrics(on_gpu)["nll"] == pytest.approx(metrics(on_cpu)["nll"], rel=0.02, abs=1e-3)
    assert np.allclose(table(on_gpu)["uncertainty"], table(on_cpu)["uncertainty"], rtol=0.02)
    return on_gpu, on_cpu


@pytest.mark.parametrize(
    ("bundle", "write", "settings"),
    [
        ("mri_t1_t2_bayescap", partial(write_volumes, classes=0), {"width": 4}),
        ("isic_lesion_vvl", pictures, SEGMENTATION | {"sigma": None, "amp": False}),
        ("lidc_nodule_vvl", pictures, SEGMENTATION | {"method": "last_layer"}),
        ("medmnist_vvl", write_classes, {"width": 2, "sigma": 0.05}),
        ("stored_predictions", partial(write_volumes, classes=3, stored=True), {}),
        ("stored_predictions", partial(write_volumes, classes=3, stored=True), {"method": "error_cap", "roi_size": 8}),
        ("stored_predictions", partial(write_volumes, classes=0, stored=True), {"roi_size": 8}),
        ("restoration_bayescap", pictures, {"degradation": "inpainting", "steps_per_epoch": 2, "hole_width": 4.0}),
        ("isic_lesion_vvl", pictures, SEGMENTATION | {"method": "ensemble", "sigma": None}),
        # The simulated device has no compiler.
        ("isic_lesion_vvl", pictures, SEGMENTATION | {"method": "sparse_vi", "compile": not simulated}),
    ],
)
def test_all_stages_run_on_a_gpu_and_the_cpu_agrees(run, tmp_path, bundle, write, settings):
    settings = {name: value for name, value in settings.items() if value is not None}
    assert_the_cpu_agrees(run, bundle, write(tmp_path / "data"), tmp_path, **settings)


def wrapped(folder, form):
    assert main(["wrap", str(write_bundle(folder / "theirs", form)), str(folder / "ours")]) == 0
    return folder / "ours"


@pytest.mark.parametrize(
    ("name", "classes", "changes"),
    [
        ("inverted probabilities", 2, {"inferer": WINDOWS | {"device": "cpu"}}),
        ("largest component in yaml", 3, {"inferer": WINDOWS | {"device": "cuda:0", "sw_device": "cuda:0"}}),
        ("largest component in yaml", 3, {"after": [step("Activationsd", "pred", softmax=True), INVERT]}),
        ("overlapping labels from scripts", 3, {}),
        ("softmax inside, not inverted", 2, {"inferer": WINDOWS | {"device": "cpu"}}),
        ("synthesis", 0, {"inferer": WINDOWS | {"device": "cpu"}}),
    ],
)
def test_a_wrapped_bundle_runs_on_a_gpu_whichever_device_it_names(run, tmp_path, name, classes, changes):
    data = write_volumes(tmp_path / "data", classes, images=2 if "overlapping" in name else 1)
    runs = assert_the_cpu_agrees(run, wrapped(tmp_path, FORMS[name] | changes), data, tmp_path)
    assert np.isclose(*(read_map(out, "c14", "prediction") for out in runs), atol=1e-2).mean() > 0.99


def test_under_torchrun_each_process_takes_its_own_gpu_for_the_one_that_a_bundle_names(run, tmp_path):
    form = FORMS["inverted probabilities"] | {"inferer": WINDOWS | {"device": "cuda:0", "sw_device": "cuda:0"}}
    ours, data = wrapped(tmp_path, form), write_volumes(tmp_path / "data")
    alone = run(ours, "all", data, tmp_path / "alone", max_epochs=1, alpha=0.3)
    places = {"dataset_dir": data, "output_dir": tmp_path / "shared", "ckpt_dir": alone, "tracking_uri": run.store}
    words = ["run", str(ours), "evaluate", f"--device={GPU}", *(f"--{name}={value}" for name, value in places.items())]
    # The simulated device answers to any index.
    start = "import second_device, torch; torch.fake.device_count = lambda: 2" if simulated else ""
    program = f"{start}\nfrom uqmed.cli import main\nraise SystemExit(main({words}))"
    said = torchrun(tmp_path, program, processes=2 if simulated else min(torch.cuda.device_count(), 2))
    assert f"on {GPU}:0" in said and table(tmp_path / "shared")["status"].tolist() == ["ok", "ok"]
    assert np.allclose(table(tmp_path / "shared")["uncertainty"], table(alone)["uncertainty"], rtol=0.02)


def test_a_gpu_holds_no_map_at_the_files_size(run, tmp_path):
    """Finer files give the network the same grid."""
    before = [*LOAD, step("EnsureTyped", device="cuda:0"), step("Resized", spatial_size=[8, 8, 8], mode="area")]
    after = [step("Activationsd", "pred", softmax=True), INVERT | {"device": "@device"}, ARGMAX]
    ours = wrapped(tmp_path, {"network_def": unet(3, 1, 14), "before": before, "after": after})
    out = run(ours, "fit", write_volumes(tmp_path / "data", 3), tmp_path / "out", max_epochs=1)
    pipeline, rng = uqmed.Pipeline(out / "models", bundle=ours, device=GPU), np.random.default_rng(0)
    paths = [save(tmp_path / f"{side}.nii", blob((side,) * 3, rng)[0]) for side in (16, 64)]
    small, large = [peak_bytes(partial(pipeline, path)) for path in (paths[0], *paths)][1:]
    assert small > 0 and large - small < 0.2 * 64**3
