"""Train three folds of a small MONAI U-Net, as a group that uses nnU-Net would have them.

They learn from the patients without a stored prediction, so the others stay unseen. Nothing here uses uqmed.

python scripts/train_folds.py DATA/openkbp folds/openkbp
"""

import argparse
import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import torch
from monai import transforms
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch import Tensor

FOLDS = 3
_THICK = 4  # slices this many times as far apart as their pixels are taken one by one


def read(path: Path, *, is_image: bool) -> Tensor:
    """(1, i, j, k). An image is standardised, and a CT first cut to the range of soft tissue and light bone."""
    values = torch.from_numpy(np.asarray(nibabel.load(path).dataobj, np.float32))[None]  # type: ignore[attr-defined]
    if not is_image:
        return values
    return values.clamp(-200, 400) / 150 if values.min() < -500 else (values - values.mean()) / values.std()


def network_for(data: Path) -> UNet:
    spacing = nibabel.load(data / pd.read_csv(data / "dataset.csv")["image"][0]).header.get_zooms()  # type: ignore[attr-defined]
    classes, dims = len(json.loads((data / "labels.json").read_text())), 2 if spacing[2] > _THICK * spacing[0] else 3
    channels = (16, 32, 64, 96) if dims == 2 else (16, 32, 64)
    return UNet(dims, 1, classes, channels, (2,) * (len(channels) - 1), num_res_units=2, norm="batch", act="relu")


def train(network: UNet, cases: list[dict[str, Tensor]], steps: int) -> None:
    keys, is_flat = ["image", "label"], network.dimensions == 2
    size, batch_size = ((96, 96, 1), 16) if is_flat else ((48, 48, 32), 2)
    augment = transforms.Compose(
        [
            transforms.SpatialPadd(keys, size),
            transforms.RandSpatialCropd(keys, size),
            transforms.RandScaleIntensityd("image", 0.15, prob=0.5),
            transforms.RandShiftIntensityd("image", 0.15, prob=0.5),
        ]
    )
    loss = DiceCELoss(softmax=True, to_onehot_y=True, include_background=False, batch=True)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        batch = [augment(cases[int(index)]) for index in torch.randint(len(cases), (batch_size,))]
        image, label = (torch.stack([case[key].as_tensor() for case in batch]).squeeze(-1) for key in keys)
        optimizer.zero_grad()
        loss(network(image), label).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="openkbp or acdc")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    table = pd.read_csv(options.data / "dataset.csv")
    table = table[~table["patient_id"].isin(pd.read_csv(options.data / "predicted.csv")["patient_id"])]
    folds = pd.factorize(table["patient_id"])[0] % FOLDS
    options.output.mkdir(parents=True, exist_ok=True)
    for fold in range(FOLDS):
        set_determinism(fold)
        rows = table[folds != fold].to_dict("records")
        cases = [
            {key: read(options.data / row[key], is_image=key == "image") for key in ("image", "label")} for row in rows
        ]
        train(network := network_for(options.data), cases, options.steps)
        torch.save(network.state_dict(), options.output / f"fold_{fold}.pt")
        print(f"Fold {fold} is trained, on {len(cases)} cases.", flush=True)


if __name__ == "__main__":
    main()
