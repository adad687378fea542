"""Simulated volumes, and a plain MONAI bundle for them with its wrapped and calibrated twin."""

import csv
import json
import logging
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigParser
from torch.nn import functional as F

from uqmed.cli.run import run
from uqmed.wrapping.wrap import Choices, wrap

# As scanners store them: the bundles turn the volumes to RAS, and their maps back.
_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])
_LABELLED_SIZE, _LABELLED_CASES = (24, 24, 16), 16
_WINDOWS = {"_target_": "SlidingWindowInferer", "roi_size": [64, 64, 64], "sw_batch_size": 2, "overlap": 0.125}
# A softmax's other four maps, as a plain bundle would make them.
_OTHER_MAPS = {
    "uncertainty": ("$lambda p: torch.special.entr(p).sum(0, keepdim=True)", "float32"),
    "probability": ("$lambda p: p[1:]", "float32"),
    "lower": ("$lambda p: p[1:] > 0.9", "uint8"),
    "upper": ("$lambda p: p[1:] > 0.1", "uint8"),
}


def simulated(size: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy image of a bright ball, and the ball."""
    random = np.random.default_rng(seed)
    axes = np.ix_(
        *(np.linspace(-1, 1, side, dtype=np.float32) - np.float32(random.uniform(-0.3, 0.3)) for side in size)
    )
    ball = np.asarray(sum(axis**2 for axis in axes)) < random.uniform(0.1, 0.4)
    return (50 * random.standard_normal(size, np.float32) + 300 + np.float32(200) * ball).astype(np.int16), ball


def write_volumes(folder: Path, size: tuple[int, ...], count: int, task: str | None = None, first: int = 0) -> Path:
    """With a task they have labels. A folder that is complete is kept."""
    if (folder / "dataset.csv").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(first, first + count):
        image, ball = simulated(size, number)
        volumes = {"image": image, "label": ball.astype(np.uint8 if task == "segmentation" else np.float32)}
        rows.append({name: f"{name}_{number}.nii.gz" for name in (volumes if task else ["image"])})
        for name, file in rows[-1].items():
            nibabel.Nifti1Image(volumes[name], _AFFINE).to_filename(folder / file)
    with (folder / "dataset.csv").open("w", newline="") as table:
        writer = csv.DictWriter(table, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder


def plain_bundle(folder: Path, task: str, channels: list[int], *, windows: bool) -> Path:
    """A briefly trained U-Net. Beside ``inference.json`` lies ``all_maps.json``, which writes five maps."""
    if (folder / "models/model.pt").exists():
        return folder

    def step(name: str, keys: str = "pred", **arguments: Any) -> dict[str, Any]:
        return {"_target_": name, "keys": keys, **arguments}

    def save(key: str, dtype: str) -> dict[str, Any]:
        options = {"output_postfix": key, "output_dtype": dtype, "resample": False, "print_log": False}
        return step("SaveImaged", key, output_dir="@output_dir", **options)

    is_mask = task == "segmentation"
    before = [step("LoadImaged", "image"), step("EnsureChannelFirstd", "image")]
    before += [step("Orientationd", "image", axcodes="RAS", labels=None), step("NormalizeIntensityd", "image")]
    # Only the orientation is undone, as the output has other units than the image.
    invert = step("Orientationd", axcodes="LPS", labels=None)
    after = [step("Activationsd", softmax=True), step("AsDiscreted", argmax=True)] if is_mask else []
    strides = [2] * (len(channels) - 1)
    config = {
        "imports": ["$import glob"],
        "bundle_root": ".",
        "dataset_dir": ".",
        "output_dir": ".",
        "device": "cpu",
        "network_def": {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 1 + is_mask}
        | {"channels": channels, "strides": strides, "norm": "batch"},
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "data": "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/image_*'))]",
        "dataset": {"_target_": "Dataset", "data": "@data", "transform": "@preprocessing"},
        "inferer": _WINDOWS if windows else {"_target_": "SimpleInferer"},
        "postprocessing": {
            "_target_": "Compose",
            "transforms": [*after, invert, save("pred", "uint8" if is_mask else "float32")],
        },
        "loader": {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
        | {"load_dict": {"model": "@network"}},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "val_data_loader": {"_target_": "ThreadDataLoader", "dataset": "@dataset"},
            "val_handlers": ["@loader"],
            **{name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")},
        },
        "run": ["$@evaluator.run()"],
    }
    all_maps = [step("Activationsd", softmax=True), invert, step("CopyItemsd", times=4, names=list(_OTHER_MAPS))]
    for name, (function, dtype) in _OTHER_MAPS.items():
        all_maps += [step("Lambdad", name, func=function), save(name, dtype)]
    all_maps += [step("AsDiscreted", argmax=True), save("pred", "uint8")]
    files = {
        "inference": config,
        "all_maps": config | {"postprocessing": {"_target_": "Compose", "transforms": all_maps}},
        "metadata": {"task": task},
    }
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"configs/{name}.json").write_text(json.dumps(content, indent=1))
    torch.manual_seed(0)
    network = _trained(ConfigParser(config).get_parsed_content("network_def"), is_mask)
    torch.save(network.state_dict(), folder / "models/model.pt")
    return folder


def _trained(network: torch.nn.Module, is_mask: bool) -> torch.nn.Module:
    """Well enough for masks that are objects, which are written faster than noise."""
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for seed in range(80):
        image, ball = (torch.from_numpy(part).float()[None, None] for part in simulated(_LABELLED_SIZE, seed))
        output = network((image - image.mean()) / image.std())
        optimizer.zero_grad()
        (F.cross_entropy(output, ball[:, 0].long()) if is_mask else F.mse_loss(output, ball)).backward()
        optimizer.step()
    return network


def wrapped(plain: Path, task: str, method: str) -> tuple[Path, Path]:
    """The bundle with uncertainty, and its calibrated model."""
    bundle, fitted = (plain.with_name(f"{plain.name}_{method}{ending}") for ending in ("", "_run"))
    if not bundle.exists():
        wrap(plain, bundle, Choices(task=task, method=method))
    if not (fitted / "models/calibration.json").exists():
        data = write_volumes(plain.with_name(f"labelled_{task}"), _LABELLED_SIZE, _LABELLED_CASES, task, first=10_000)
        logging.disable()
        for stage in ("fit", "calibrate"):
            settings = {"max_epochs": 1, "steps_per_epoch": 2, "alpha": 0.3, "overwrite": True, "device": "cpu"}
            run(str(bundle), stage, dataset_dir=str(data), output_dir=str(fitted), **settings)
    return bundle, fitted / "models"
