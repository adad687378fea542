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
from uqmed.io.doubts import doubts_about
from uqmed.io.grids import is_same_grid
from uqmed.io.labels import FOREGROUND_VALUES
from uqmed.io.refusals import describe
from uqmed.io.scan import Limits, Scan, Source

_ORDINALS = {2: "second", 3: "third", 4: "fourth"}
_MOST_UNCOVERED = 0.05  # of the first image's tissue; the fields of view of two sequences seldom end alike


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

    The doubts about all its files stand in ``grid``.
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
    grid = stacked([_image(source, case.row, limits) for source in case.images], "image")
    label = covered = None
    doubts = list(grid.doubts)
    if labels == "image":
        scans = [io.read_image(source, limits) for source in case.labels]
        label, covered = _label_image(scans, grid)
        doubts += [doubt for scan in scans for doubt in doubts_about("label", scan) + frame_doubts("label", scan, grid)]
    elif labels == "mask":
        scans = [_mask(source, grid, classes, case.label_values, limits) for source in case.labels]
        label = np.concatenate([scan.array for scan in scans])
        doubts += [doubt for scan in scans for doubt in doubts_about("label", scan)]
    grid = replace(grid, doubts=tuple(dict.fromkeys(doubts)))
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


def frame_doubts(role: str, scan: Scan, like: Scan) -> tuple[str, ...]:
    """Resampling goes by positions, which DICOM makes comparable only within one frame of reference."""
    if not (scan.dicom and like.dicom) or is_same_grid(scan, like):
        return ()
    from uqmed.io.dicom.series import share_frame_of_reference  # which imports pydicom

    if share_frame_of_reference(scan.dicom, like.dicom):
        return ()
    return (f"The {role} has a DICOM frame of reference of its own, so it may not be aligned.",)


def stacked(scans: list[Scan], noun: str) -> Scan:
    """As channels on the grid of the first. Their doubts call each an "image" or whatever ``noun`` is."""
    first, *others = scans
    if not others:
        return replace(first, doubts=doubts_about(noun, first))
    array = np.concatenate([first.array, *(io.resample_like(scan, first).array for scan in others)])
    doubts = doubts_about(f"first {noun}", first)
    for number, scan in enumerate(others, start=2):
        role = _ORDINALS.get(number, f"{number}th") + f" {noun}"
        doubts += doubts_about(role, scan) + frame_doubts(role, scan, first)
        if (covered := io.covered(scan, first)) is not None:
            tissue = first.array[0] >= first.array[0].mean()
            if (share := np.count_nonzero(tissue & ~covered) / (np.count_nonzero(tissue) or 1)) > _MOST_UNCOVERED:
                doubts += (f"The {role} misses {share:.0%} of the tissue in the first, and is taken as 0 there.",)
    return replace(first, array=array, doubts=doubts)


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


def _mask(source: Source, like: Scan, classes: int, declared: tuple[int, ...] | None, limits: Limits) -> Scan:
    mask = io.read_mask_scan(source, like, classes, limits)
    if declared is None or (classes == 2 and declared[-1] in FOREGROUND_VALUES):
        return mask
    if unknown := sorted(set(np.unique(mask.array[mask.array > 0]).tolist()) - set(declared)):
        raise InputError(
            f"{describe(source)} holds the label {listed(unknown)}, but the data set declares only "
            f"{listed(declared, most=12)}. Correct the mask, or add the label to dataset.json."
        )
    return mask


def _label_image(scans: list[Scan], like: Scan) -> tuple[np.ndarray, np.ndarray | None]:
    label = np.concatenate([io.resample_like(scan, like).array for scan in scans]).astype(np.float32, copy=False)
    masks = [mask for scan in scans if (mask := io.covered(scan, like)) is not None]
    return label, np.logical_and.reduce(masks) if masks else None
