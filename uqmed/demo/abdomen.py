"""Simulated abdominal CTs with six organs, and the masks of a make-believe network, in nnU-Net's folders."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

from uqmed.files import whole_file

_SHAPE, _SPACING_MM = (64, 48, 36), (5.0, 5.0, 6.0)
_NEW_SCANS = 20


class _Organ(NamedTuple):
    centre: tuple[float, float, float]  # RAS millimetres from the scan's middle
    radii: tuple[float, float, float]
    level: float  # Hounsfield units


_ORGANS = {
    "liver": _Organ((62, 18, 42), (62, 58, 46), 110),
    "spleen": _Organ((-88, -22, 50), (27, 36, 34), 125),
    "kidney_right": _Organ((62, -42, -42), (24, 24, 42), 175),
    "kidney_left": _Organ((-62, -42, -32), (24, 24, 42), 175),
    "stomach": _Organ((-46, 42, 40), (34, 28, 38), 20),
    "vertebra": _Organ((0, -56, 0), (21, 21, 30), 420),
}
_VALUES = {name: value for value, name in enumerate(_ORGANS, start=1)}


def _swap_kidneys(labels: np.ndarray) -> None:
    right, left = (labels == _VALUES[name] for name in ("kidney_right", "kidney_left"))
    labels[right], labels[left] = _VALUES["kidney_left"], _VALUES["kidney_right"]


def _lose_spleen(labels: np.ndarray) -> None:
    labels[labels == _VALUES["spleen"]] = 0


def _cut_liver(labels: np.ndarray) -> None:
    liver = labels == _VALUES["liver"]
    liver[:, :, : int(np.quantile(liver.nonzero()[2], 0.35))] = False
    labels[liver] = 0


# What is done to the masks of some new scans.
FAILURES: dict[str, tuple[str, Callable[[np.ndarray], None]]] = {
    "new_04": ("the kidneys are swapped", _swap_kidneys),
    "new_11": ("the spleen is missing", _lose_spleen),
    "new_17": ("most of the liver is cut off", _cut_liver),
}


def write_abdomens(folder: Path, *, patients: int = 60, seed: int = 0) -> None:
    """No scan is of a real patient. The same seed gives the same files.

    ``folder/labelled`` gets nnU-Net's ``dataset.json``, ``imagesTs`` and ``labelsTs``, and ``folder/predictions`` their
    masks. ``folder/new`` and ``folder/new_predictions`` get twenty further scans, some with one of the ``FAILURES``.
    """
    labelled_rng, new_rng = np.random.default_rng(seed).spawn(2)
    for name in (f"case_{number:02d}" for number in range(1, patients + 1)):
        image, label, prediction = _simulate(labelled_rng)
        _write(folder / f"labelled/imagesTs/{name}_0000.nii.gz", image)
        _write(folder / f"labelled/labelsTs/{name}.nii.gz", label)
        _write(folder / f"predictions/{name}.nii.gz", prediction)
    with whole_file(folder / "labelled/dataset.json") as partial:
        partial.write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": {"background": 0} | _VALUES}, indent=1))
    for name in (f"new_{number:02d}" for number in range(1, _NEW_SCANS + 1)):
        image, _, prediction = _simulate(new_rng)
        if name in FAILURES:
            FAILURES[name][1](prediction)
        _write(folder / f"new/{name}.nii.gz", image)
        _write(folder / f"new_predictions/{name}.nii.gz", prediction)


def _simulate(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An image, its true labels, and predicted ones, whose organs are each a little or sometimes far off."""
    axes = ((np.arange(side) - (side - 1) / 2) * spacing for side, spacing in zip(_SHAPE, _SPACING_MM, strict=True))
    places = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1) / rng.normal(1, 0.04, 3) + rng.normal(0, 4, 3)
    places += 3 * np.stack([_waves(rng, 4) for _ in range(3)], axis=-1)
    body = np.linalg.norm(places[..., :2] / (142, 102), axis=-1)
    image = np.select([body > 1, body > 0.9], [-1000.0, 45.0], -90.0)
    label, prediction = np.zeros((2, *_SHAPE), np.uint8)
    for value, organ in enumerate(_ORGANS.values(), start=1):
        depth = 1 - np.linalg.norm(
            (places - rng.normal(organ.centre, 3)) / organ.radii / rng.uniform(0.9, 1.1, 3), axis=-1
        )
        label[depth > 0], image[depth > 0] = value, organ.level * rng.uniform(0.8, 1.2)
        error = rng.uniform(0.02, 0.08) if rng.random() > 0.02 else 0.3
        prediction[(depth + error * (_waves(rng, 9) - 0.2) > 0) & (depth > -0.4)] = value
    image = ndimage.gaussian_filter(image, rng.uniform(0.4, 0.8)) + rng.normal(0, rng.uniform(8, 25), _SHAPE)
    return image.astype(np.int16), label, prediction


def _waves(rng: np.random.Generator, knots: int) -> np.ndarray:
    """A smooth random field."""
    field = rng.standard_normal((knots,) * 3)
    for side in _SHAPE:  # each step moves the first axis to the end
        nearness = np.exp(-np.square(np.linspace(0, knots - 1, side) - np.arange(knots)[:, None]))
        field = np.tensordot(field, nearness / np.linalg.norm(nearness, axis=0), axes=(0, 0))
    return field


def _write(path: Path, values: np.ndarray) -> None:
    image = nib.Nifti1Image(values, np.diag([*_SPACING_MM, 1]))
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = "simulated"
    with whole_file(path) as partial:
        nib.save(image, partial)
