"""Stores what today's uqmed writes, for every later one to open. All data is simulated.

python -m tests.promises.freeze tests/promises/v2
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import uqmed
from tests.cohorts import blob, blob_batches, body, save, table, two_modalities, write_table
from tests.promises.models import network_for, network_of_two_modalities, outputs
from tests.service.makers import eventually, patient, write_labelled, write_mask
from tests.wrapping.bundles import FORMS, write_bundle
from uqmed.bundle_folders import BUNDLES
from uqmed.cli import main
from uqmed.inferers import METHODS
from uqmed.service.service import Service
from uqmed.tasks import TASKS

_WITH_TRIAGE = ("bayescap", "vvl", "last_layer", "error_cap")  # each such calibration takes 40 kB
_UNET = "--filters [4,8,8] --image_size [16,16] --learning_rate 0.03 --sigma 0.1"
_RUNS = {
    "mri_t1_t2_bayescap": ("pairs", "--width 2 --patch_size 16"),
    "restoration_bayescap": ("pairs", "--width 2 --patch_size 16 --steps_per_epoch 8 --degradation motion_blur"),
    "lidc_nodule_vvl": ("masks", _UNET),
    "isic_lesion_vvl": ("masks", _UNET),
    "medmnist_vvl": ("classes", "--width 2 --sigma 0.1"),
    "stored_predictions": ("masks", ""),
    "wrapped": ("masks", ""),
}


def freeze_python(folder):
    images = blob_batches(2, seed=9)[0]["image"]
    expected = {"images": images.numpy()}
    for task in ("regression", "segmentation", "classification"):
        train, validation, calibration = (_batches(task, seed) for seed in range(3))
        for method in _methods_of(task):
            torch.manual_seed(0)
            model = uqmed.attach(network_for(task), task=task, method=method, example=images)
            model.fit(train, validation=validation if method in _WITH_TRIAGE else None, max_epochs=2)
            model.calibrate(calibration, alpha=0.2).save(folder / f"{task}-{method}")
            expected |= {f"{task}-{method}/{name}": value for name, value in outputs(model.predict(images)).items()}
    np.savez_compressed(folder / "expected.npz", **expected)
    uqmed.load(folder / "segmentation-last_layer", network_for("segmentation")).export(folder.parent / "model.onnx")


def freeze_orientation(folder):
    """The other models' images have no usual orientation, so they store none."""
    rng = np.random.default_rng(0)
    images, masks = torch.tensor(np.array([body((16, 16), rng) for _ in range(52)])).split(1, dim=1)
    torch.manual_seed(0)
    model = uqmed.attach(network_for("segmentation"), task="segmentation", method="last_layer", example=images[:2])
    batches = list(zip(images[4:].split(4), masks[4:].long().split(4), strict=True))
    model.fit(batches[:2], max_epochs=1).calibrate(batches[2:]).save(folder)
    np.save(folder / "images.npy", images[:4].numpy())


def freeze_modalities(folder):
    images, masks = two_modalities(24)
    torch.manual_seed(0)
    model = uqmed.attach(network_of_two_modalities(), task="segmentation", method="plain", example=images[:2])
    model.calibrate([(images[4:], masks[4:])]).save(folder)
    np.save(folder / "images.npy", images[:4].numpy())


def _methods_of(task):
    if task == "classification":
        return ["vvl", "last_layer", "plain"]
    serving = (name for name, method in METHODS.items() if issubclass(method.returns, TASKS[task].predicts))
    return [name for name in serving if METHODS[name].runs_network]


def _batches(task, seed):
    labelled = {
        "regression": lambda mask: mask.float(),
        "segmentation": lambda mask: mask,
        "classification": lambda mask: (mask.flatten(1).sum(1) > 45).long(),
    }[task]
    return [(batch["image"], labelled(batch["label"])) for batch in blob_batches(24, seed=seed)]


def freeze_bundles(folder):
    """The data and the copies of the configs are zipped, so that no search and replace can reach them."""
    os.chdir(tempfile.mkdtemp())
    _write_data(Path("inputs"))
    main(["wrap", str(write_bundle(Path("theirs").absolute(), FORMS["pictures"])), "inputs/wrapped"])
    shutil.copytree(BUNDLES / "stored_predictions/models", "inputs/stored_predictions/models")  # it cannot train one
    commands = {}
    for bundle, (data, options) in _RUNS.items():
        if bundle != "wrapped":
            shutil.copytree(BUNDLES / bundle / "configs", f"inputs/{bundle}/configs")
        commands[bundle] = ["--dataset_dir", f"inputs/{data}", "--alpha", "0.2", "--max_epochs", "3", *options.split()]
        main(["run", f"inputs/{bundle}", "all", "--output_dir", bundle, *commands[bundle]])
        shutil.copytree(f"{bundle}/models", folder / bundle / "models", ignore=shutil.ignore_patterns(".*"))
        for name in ("cases.csv", "metrics.json", "splits.json"):
            shutil.copy(f"{bundle}/{name}", folder / bundle)
    compare = ["compare", "isic_lesion_vvl", "--output_dir", "compared", "--methods", "plain", "--seeds", "1"]
    main([*compare, "--corruptions", "none", *commands["isic_lesion_vvl"]])
    shutil.copy("compared/comparison.csv", folder)
    (folder / "options.json").write_text(json.dumps(commands, indent=1) + "\n")
    shutil.make_archive(str(folder / "inputs"), "zip", base_dir="inputs")


def _write_data(folder):
    rng, rows = np.random.default_rng(0), []
    for number in range(60):
        image, mask = blob((20, 20), rng)
        files = {"image": 60 * image + 90, "mask": 255 * mask, "target": 150 * mask + 50, "guess": 255 * (image > 0.5)}
        names = {name: f"../files/{name}{number}.png" for name in files}
        for name, values in files.items():
            save(folder / "files" / f"{name}{number}.png", values.clip(0, 255).astype(np.uint8))
        rows.append(names | {"case_id": f"c{number}", "size": "large" if mask.sum() > 70 else "small"})
    listed = pd.DataFrame(rows)
    for data, label in {"pairs": "target", "masks": "mask", "classes": "size"}.items():
        columns = {"case_id": "case_id", "image": "image", "label": label} | (
            {"prediction": "guess"} if data == "masks" else {}
        )
        write_table(folder / data, {name: listed[column] for name, column in columns.items()})


def freeze_results(folder):
    """Whole output folders for named structures and lesions: of ``all``, and of a service with its audit."""
    os.chdir(tempfile.mkdtemp())
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').absolute()}"
    data, inbox, corrections, run, out = (
        Path("results", name).absolute() for name in ("data", "inbox", "corrections", "run", "out")
    )
    data.mkdir(parents=True)
    places = ["--dataset_dir", str(write_labelled(data, count=26)), "--output_dir", str(run)]
    assert main(["run", "stored_predictions", "all", *places, "--lesions", "core"]) == 0
    for seed in range(6):
        write_mask(inbox / f"p{seed}.nii", seed)
        save(corrections / f"p{seed}.nii.gz", patient(seed)[1])
    places = {"dataset_dir": str(inbox), "output_dir": str(out), "ckpt_dir": str(run)}
    with Service("stored_predictions", **places, settle=0.1, audit_rate=1).running() as service:
        eventually(lambda: not service.step() and (out / "cases.csv").exists() and len(table(out)) == 6)
    assert main(["monitor", str(out), "--corrections", str(corrections)]) == 0
    assert main(["cohort", str(out), "--labelled", str(run)]) == 0
    for page in Path("results").rglob("*.html"):  # large, and never read again
        page.unlink()
    shutil.make_archive(str(folder / "results"), "zip", root_dir="results")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    freeze_python(target / "python")
    freeze_orientation(target / "orientation")
    freeze_modalities(target / "modalities")
    freeze_bundles(target / "bundles")
    freeze_results(target)
