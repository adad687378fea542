"""Train a plain MONAI network on the Decathlon's hippocampus crops and save it as an ordinary bundle.

Nothing here uses uqmed: this stands for the network that a user already has. It also writes two tables of patients
that the network has not seen, one of forty and one of the rest.

python scripts/train_hippocampus.py DATA/hippocampus hippocampus
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.utils import set_determinism

METADATA = {
    "version": "0.1.0",
    "task": "Hippocampus segmentation",
    "network_data_format": {
        "outputs": {"pred": {"channel_def": {"0": "background", "1": "anterior", "2": "posterior"}}}
    },
}
CONFIG = {
    "imports": ["$import glob"],
    "bundle_root": ".",
    "dataset_dir": "imagesTs",
    "output_dir": "$@bundle_root + '/eval'",
    "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
    "network_def": {
        "_target_": "UNet",
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": 3,
        "channels": [16, 32, 64],
        "strides": [2, 2],
        "num_res_units": 1,
        "norm": "batch",
    },
    "network": "$@network_def.to(@device)",
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
            {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS", "labels": None},
            {"_target_": "NormalizeIntensityd", "keys": "image"},
            {"_target_": "DivisiblePadd", "keys": "image", "k": 4},
        ],
    },
    "dataset": {
        "_target_": "Dataset",
        "data": "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/*.nii*'))]",
        "transform": "@preprocessing",
    },
    "inferer": {"_target_": "SimpleInferer"},
    "postprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"},
            {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
            {"_target_": "KeepLargestConnectedComponentd", "keys": "pred"},
            {
                "_target_": "SaveImaged",
                "keys": "pred",
                "output_dir": "@output_dir",
                "output_postfix": "",
                "separate_folder": False,
                "print_log": False,
            },
        ],
    },
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/model.pt'",
                "load_dict": {"model": "@network"},
            }
        ],
    },
    "run": ["$@evaluator.run()"],
}


def cases_by_patient(folder: Path) -> list[list[dict[str, str]]]:
    """In a seeded order. Cases 2k − 1 and 2k are the two sides of one scan."""
    patients: dict[int, list[dict[str, str]]] = {}
    for image in sorted((folder / "imagesTr").glob("hippocampus_*")):
        patient = (int(image.name.split("_")[1].split(".")[0]) + 1) // 2
        case = {"image": str(image), "label": str(folder / "labelsTr" / image.name), "patient_id": str(patient)}
        patients.setdefault(patient, []).append(case)
    return [patients[patient] for patient in np.random.default_rng(0).permutation(sorted(patients))]


def train(cases: list[dict[str, str]], epochs: int) -> torch.nn.Module:
    keys = ("image", "label")
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Orientationd(keys, "RAS", labels=None),
        transforms.NormalizeIntensityd("image"),
        transforms.DivisiblePadd(keys, 4),
        transforms.SpatialPadd(keys, (32, 48, 32)),
        transforms.EnsureTyped(keys, track_meta=False),
        transforms.RandSpatialCropd(keys, (32, 48, 32)),
        transforms.RandFlipd(keys, 0.5, 0),
        transforms.RandScaleIntensityd("image", 0.15, prob=0.8),
    ]
    loader = DataLoader(CacheDataset(cases, transforms.Compose(steps), progress=False), batch_size=2, shuffle=True)
    network = ConfigParser(CONFIG).get_parsed_content("network_def")
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(loader) + 1, pct_start=0.1)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss(network(batch["image"].as_subclass(torch.Tensor)), batch["label"].as_subclass(torch.Tensor)).backward()
            optimizer.step()
            schedule.step()
    return network


def write_table(folder: Path, patients: list[list[dict[str, str]]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "dataset.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["image", "label", "patient_id"])
        writer.writeheader()
        writer.writerows(case for cases in patients for case in cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--training_patients", type=int, default=45)
    parser.add_argument("--labelled_patients", type=int, default=40)
    options = parser.parse_args()
    set_determinism(0)
    patients, seen = cases_by_patient(options.data.absolute()), options.training_patients
    network = train([case for cases in patients[:seen] for case in cases], options.epochs)
    bundle = options.folder / "bundle"
    for name in ("configs", "models"):
        (bundle / name).mkdir(parents=True, exist_ok=True)
    (bundle / "configs/inference.json").write_text(json.dumps(CONFIG, indent=2))
    (bundle / "configs/metadata.json").write_text(json.dumps(METADATA, indent=2))
    torch.save(network.state_dict(), bundle / "models/model.pt")
    write_table(options.folder / "labelled", patients[seen : seen + options.labelled_patients])
    write_table(options.folder / "remaining", patients[seen + options.labelled_patients :])


if __name__ == "__main__":
    main()
