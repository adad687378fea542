"""Small simulated data sets, and reading a run's results."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import ndimage

SPLITS = {"train": 12, "val": 10, "calibration": 20, "test": 8}


def blob(shape, rng, classes=2):
    """A noisy image of a ball, with a core where there are three classes, and its label map."""
    centre = [side * rng.uniform(0.35, 0.65) for side in shape]
    distance = np.sqrt(
        sum(((axis - place) / side) ** 2 for axis, place, side in zip(np.indices(shape), centre, shape, strict=True))
    )
    radius = rng.uniform(0.18, 0.3)
    label = sum((distance < radius * share).astype(np.uint8) for share in (1, 0.6)[: classes - 1])
    return (label + rng.normal(0, rng.uniform(0.1, 0.5), shape)).astype(np.float32), label


def blob_batches(count, shape=(16, 16), classes=2, seed=0, size=4):
    rng = np.random.default_rng(seed)
    images, labels = (
        torch.from_numpy(np.stack(part))[:, None]
        for part in zip(*(blob(shape, rng, classes) for _ in range(count)), strict=True)
    )
    return [
        {"image": image, "label": label} for image, label in zip(images.split(size), labels.split(size), strict=True)
    ]


def body(shape, rng):
    """A noisy image of a ball, and its mask. A bright spot gives it a front and a top, but no left or right."""
    centre, radius = rng.uniform(0.45, 0.55, len(shape)), rng.uniform(0.3, 0.36)
    offsets = np.moveaxis(np.indices(shape), 0, -1) / np.subtract(shape, 1) - centre
    mask, spot = (np.linalg.norm(offsets - shift, axis=-1) for shift in (0, [0, 0.14, 0.14][: len(shape)]))
    image = 1.0 * (mask < radius) + (spot < 0.18) + rng.normal(0, 0.1, shape)
    return image.astype(np.float32), (mask < radius).astype(np.uint8)


def two_modalities(count, seed=0, shape=(24, 24)):
    """Each patient's own smooth anatomy, in two contrasts, and the mask of where it is bright in the first."""
    rng = np.random.default_rng(seed)
    anatomy = ndimage.gaussian_filter(rng.normal(size=(count, 1, *shape)), 1.5, axes=range(2, 2 + len(shape)))
    anatomy /= anatomy.std()
    images = np.concatenate([anatomy, -np.tanh(anatomy)], axis=1) + rng.normal(0, 0.1, (count, 2, *shape))
    return torch.from_numpy(images).float(), torch.from_numpy(anatomy > 0).long()


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(array).save(path)
    else:
        nib.save(nib.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def write_table(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(folder / "dataset.csv", index=False)
    return folder


def write_pictures(folder, shape=(48, 64), raters=1, splits=SPLITS):
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(split for split, count in splits.items() for _ in range(count)):
        image, label = blob(shape, rng)
        row = {"image": save(folder / f"p{number}.png", (60 * image + 90).clip(0, 255).astype(np.uint8)).name}
        for rater in range(raters):
            mask = np.roll(label, rater, axis=0) * 255
            row[f"label_{rater + 1}" if raters > 1 else "label"] = save(folder / f"m{number}_{rater}.png", mask).name
        rows.append(row | {"split": split, "site": "AB"[number % 2]})
    return write_table(folder, rows)


def table(folder):
    return pd.read_csv(folder / "cases.csv", dtype={"case_id": str, "patient_id": str})


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def read_map(folder, case_id, name):
    (path,) = (folder / "cases" / case_id).glob(f"{name}.*")
    return np.asarray(nib.load(path).dataobj if path.suffix == ".gz" else Image.open(path))
