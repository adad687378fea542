"""Simulated heads: slices of the ICBM152 templates, each bent in its own way."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

SIZE = 64
SPACING_MM = 3.5
SLICE_THICKNESS_MM = 4.0
HEAD_CENTRE_MM = np.array([0.0, -17.0])
LEVELS_MM = (2.0, 30.0)
OVERSAMPLING = 2


@dataclass(frozen=True)
class Head:
    """One axial slice without noise: ``t1`` and ``t2`` are 64×64, from 0 to about 1, and ``affine`` is RAS."""

    t1: np.ndarray
    t2: np.ndarray
    affine: np.ndarray


def simulate_head(rng: np.random.Generator) -> Head:
    """Draw a slice level, a pose, a head size and a smooth deformation."""
    templates, template_affine = _templates()
    level = rng.uniform(*LEVELS_MM)
    fine = SIZE * OVERSAMPLING
    axis = (np.arange(fine) - (fine - 1) / 2) * SPACING_MM / OVERSAMPLING
    plane = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)

    turn = np.radians(rng.uniform(-7, 7))
    pose = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * rng.uniform(0.98, 1.12, size=2)
    xy = plane @ pose + HEAD_CENTRE_MM + rng.uniform(-3, 3, size=2)
    z = level + plane @ rng.uniform(-0.05, 0.05, size=2)  # a nod and a tilt of up to 3°
    bend = np.stack([smooth_field(rng, fine, knots=7) for _ in range(3)], axis=-1)
    points = np.dstack([xy, z]) + rng.uniform(1, 2.5) * bend

    voxels = np.moveaxis(nib.affines.apply_affine(np.linalg.inv(template_affine), points), -1, 0)
    t1, t2 = (_average_down(ndimage.map_coordinates(each, voxels, order=1, mode="nearest")) for each in templates)
    corner = HEAD_CENTRE_MM - (SIZE - 1) / 2 * SPACING_MM
    affine = nib.affines.from_matvec(np.diag([SPACING_MM, SPACING_MM, SLICE_THICKNESS_MM]), [*corner, level])
    return Head(t1, t2, affine)


def smooth_field(rng: np.random.Generator, size: int, *, knots: int) -> np.ndarray:
    """Return a ``size``×``size`` cubic spline through ``knots``×``knots`` standard normal values."""
    return ndimage.zoom(rng.standard_normal((knots, knots)), size / knots, order=3, mode="nearest")


def _average_down(fine: np.ndarray) -> np.ndarray:
    return fine.reshape(SIZE, OVERSAMPLING, SIZE, OVERSAMPLING).mean(axis=(1, 3))


@cache
def _templates() -> tuple[np.ndarray, np.ndarray]:
    image = nib.Nifti1Image.from_filename(Path(__file__).with_name("icbm152_slab.nii.gz"))
    templates = np.moveaxis(image.get_fdata(), -1, 0) / 255
    # The templates' air holds the averaged noise of their sources, which would outline the slab in the picture.
    air = np.percentile(templates, 25, axis=(1, 2, 3), keepdims=True)
    return np.clip(templates - air, 0, None), image.affine
