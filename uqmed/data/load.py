"""From a case to its voxels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from uqmed import io
from uqmed.data.case import Case
from uqmed.data.nodule_patches import inside_of, patch_grid, scaled_patch
from uqmed.data.npz import read_row
from uqmed.data.wording import listed
from uqmed.errors import InputError
from uqmed.io.labels import FOREGROUND_VALUES
from uqmed.io.refusals import describe
from uqmed.io.scan import Limits, Scan, Source


@dataclass(frozen=True)
class LoadedCase:
    image: Scan  # modalities as channels, on the grid of the first
    label: np.ndarray | None  # on the image's grid: float32 (channel, ...) or uint8 masks (rater, ...)
    covered: np.ndarray | None  # where a label image has data; None if everywhere
    grid: Scan  # what outputs belong on: the image itself, or the whole CT that its patches were cut from
    classes: np.ndarray | None = None  # in place of ``label``: a 0 or 1 for each of a classifier's classes


def load_case(
    case: Case, *, labels: Literal["image", "mask"] | None, classes: int = 2, limits: Limits = Limits()
) -> LoadedCase:
    """Read a case, with its labels as an image to be predicted, as masks of ``classes`` classes, or not at all.

    A case with a position gives a stack of axial patches around it, with the axes left, posterior and superior.
    """
    if case.problem:
        raise InputError(case.problem)
    if labels and case.classes is not None:
        raise InputError(
            f"The label {'|'.join(case.classes)!r} is a class, and this model needs a file. "
            "Name the label's file, or use a bundle for classification."
        )
    if labels and not case.labels:
        raise InputError(f"Case {case.case_id} has no label. Give it one, or leave it out.")
    if case.nodule is not None:
        return _nodule_slice(case, labels, limits)
    grid = _stacked([_image(source, case.row, limits) for source in case.images])
    label = covered = None
    if labels == "image":
        label, covered = _label_image(case.labels, grid, limits)
    elif labels == "mask":
        label = np.stack([_mask(source, grid, classes, case.label_values, limits) for source in case.labels])
    whole = LoadedCase(grid, label, covered, grid)
    if case.position is None:
        return whole
    return _cut(whole, patch_grid(grid, case.position, f"case {case.case_id}"), has_label_image=labels == "image")


def around_position(scan: Scan, position: Sequence[float] | None) -> LoadedCase:
    """An image in memory as a case without labels."""
    whole = LoadedCase(scan, None, None, scan)
    if position is None:
        return whole
    x, y, z = position
    return _cut(whole, patch_grid(scan, (x, y, z), "the image"), has_label_image=False)


def content_hash(scan: Scan) -> str:
    """16 hex digits of the voxels, whatever format, orientation and number type they were stored in."""
    array = scan.array
    if not scan.is_picture:
        array = np.moveaxis(apply_orientation(np.moveaxis(array, 0, -1), io_orientation(scan.affine)), -1, 0)
    digest = hashlib.sha256(str(array.shape).encode())
    for channel in array:
        for plane in channel if channel.ndim > 2 else [channel]:
            digest.update((plane.astype("<f4") + 0.0).tobytes())  # adding zero turns -0.0 into 0.0
    return digest.hexdigest()[:16]


def _image(source: Source, row: tuple[str, int] | None, limits: Limits) -> Scan:
    return read_row(source, *row, limits) if row and isinstance(source, Path) else io.read_image(source, limits)


def _stacked(scans: list[Scan]) -> Scan:
    first, *others = scans
    if not others:
        return first
    return replace(
        first, array=np.concatenate([first.array, *(io.resample_like(scan, first).array for scan in others)])
    )


def _nodule_slice(case: Case, labels: Literal["image", "mask"] | None, limits: Limits) -> LoadedCase:
    from uqmed.data.nodule_slices import load_nodule_slice  # which imports pydicom

    if labels == "image":
        raise InputError(f"Case {case.case_id} has outlines, and no image to predict. Use a segmentation bundle.")
    patch, masks = load_nodule_slice(case, limits)
    # Each map of one slice would otherwise fill a whole CT. The patch's affine still lays it over the CT in a viewer.
    return LoadedCase(patch, masks if labels else None, None, patch)


def _cut(whole: LoadedCase, patch: Scan, *, has_label_image: bool) -> LoadedCase:
    ct = whole.grid
    label = None if whole.label is None else io.paste(whole.label, ct, patch)
    covered = inside_of(ct, patch) if whole.covered is None else io.paste(whole.covered[None], ct, patch)[0]
    return LoadedCase(scaled_patch(ct, patch), label, covered if has_label_image and not covered.all() else None, ct)


def _mask(source: Source, like: Scan, classes: int, declared: tuple[int, ...] | None, limits: Limits) -> np.ndarray:
    mask = io.read_mask(source, like, classes, limits)
    if declared is None or (classes == 2 and declared[-1] in FOREGROUND_VALUES):
        return mask
    if unknown := sorted(set(np.unique(mask[mask > 0]).tolist()) - set(declared)):
        raise InputError(
            f"{describe(source)} holds the label {listed(unknown)}, but the data set declares only "
            f"{listed(declared, most=12)}. Correct the mask, or add the label to dataset.json."
        )
    return mask


def _label_image(sources: tuple[Source, ...], like: Scan, limits: Limits) -> tuple[np.ndarray, np.ndarray | None]:
    scans = [io.read_image(source, limits) for source in sources]
    label = np.concatenate([io.resample_like(scan, like).array for scan in scans]).astype(np.float32, copy=False)
    masks = [mask for scan in scans if (mask := io.covered(scan, like)) is not None]
    return label, np.logical_and.reduce(masks) if masks else None
