"""Axial patches around a position in a CT, made as the LIDC patches were."""

from collections.abc import Sequence

import numpy as np
from nibabel.orientations import axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform

from uqmed.errors import InputError
from uqmed.io.grids import LPS_TO_RAS, paste
from uqmed.io.labels import WHITE, picture_labels
from uqmed.io.pictures import read_picture
from uqmed.io.refusals import check_size, reading
from uqmed.io.scan import Limits, PatchStack, Scan

PATCH_PIXELS = 128  # of the CT's own size
REACH_MM = 20.0


def patch_grid(ct: Scan, position: Sequence[float], name: str, reach_mm: float = REACH_MM) -> Scan:
    """The voxels around an LPS position, with the axes left, posterior and superior. It ends where the slices do."""
    if ct.is_picture:
        raise InputError(f"{name} has a position in millimetres, but is a picture. Remove x_mm, y_mm and z_mm.")
    # An even width has no middle voxel, so only a fixed orientation gives one patch however the CT was stored.
    turn = ornt_transform(io_orientation(ct.affine), axcodes2ornt("LPS"))
    affine = ct.affine @ inv_ornt_aff(turn, ct.shape)
    shape = np.array(ct.shape)[turn[:, 0].argsort()]
    index = np.linalg.solve(affine, LPS_TO_RAS @ (*position, 1))[:3]
    centre = np.floor(index.round(2) + 0.5)  # headers differ in their last digits, which must not decide a tie
    if not ((centre >= 0) & (centre < shape)).all():
        raise InputError(_outside(name, position, affine, shape))
    reach = round(reach_mm / round(float(np.linalg.norm(affine[:3, 2])), 3))
    first, last = max(int(centre[2]) - reach, 0), min(int(centre[2]) + reach, int(shape[2]) - 1)
    affine[:, 3] = affine @ (*(centre[:2] - PATCH_PIXELS // 2), first, 1)
    return Scan(np.empty((0, PATCH_PIXELS, PATCH_PIXELS, last - first + 1)), affine)  # no channels, so no memory


def scaled_patch(ct: Scan, grid: Scan) -> Scan:
    """Each slice from its own lowest to its highest value as 0 to 255, unclipped, and 0 beyond the CT's edge."""
    values = paste(ct.array, ct, grid).astype(np.float64)
    inside = inside_of(ct, grid)
    low = values.min(axis=(1, 2), keepdims=True, where=inside, initial=np.inf)
    span = values.max(axis=(1, 2), keepdims=True, where=inside, initial=-np.inf) - low
    scaled = np.divide(values - low, span, out=np.zeros_like(values), where=inside & (span > 0))
    return Scan(np.rint(scaled * WHITE).astype(np.float32), grid.affine)


def read_stack(stack: PatchStack, limits: Limits) -> Scan:
    """With the axes of ``patch_grid``. The pictures state no spacing."""
    slices: list[np.ndarray] = []
    doubts: dict[str, None] = {}
    for path in stack.files:
        with reading(path):
            picture = read_picture(path, limits)
        slices.append(picture_labels(path, picture)[None] if stack.is_label else picture.values)
        doubts |= {} if stack.is_label else dict.fromkeys(picture.doubts)
        if slices[-1].shape != slices[0].shape:
            raise InputError(
                f"{path} differs from {stack.files[0].name} in size or colour. Restore the nodule's files."
            )
        check_size(stack.whole, (*slices[0].shape, len(stack.files)), limits, "voxels")
    return Scan(np.stack(slices, axis=-1).swapaxes(1, 2), LPS_TO_RAS.copy(), has_spacing=False, doubts=tuple(doubts))


def inside_of(ct: Scan, grid: Scan) -> np.ndarray:
    return paste(np.broadcast_to(True, (1, *ct.shape)), ct, grid)[0]


def _outside(name: str, position: Sequence[float], affine: np.ndarray, shape: np.ndarray) -> str:
    to_lps = (LPS_TO_RAS @ affine)[:3]
    middle, half = to_lps @ (*(shape - 1) / 2, 1), np.abs(to_lps[:, :3]) @ shape / 2
    spans = ", ".join(f"{axis} {m - h:.1f} to {m + h:.1f}" for axis, m, h in zip("xyz", middle, half, strict=True))
    return (
        f"The position ({', '.join(f'{value:g}' for value in position)}) of {name} lies outside its scan ({spans} mm). "
        "Give x_mm, y_mm and z_mm in DICOM's LPS millimetres; from RAS, change the signs of x and y."
    )
