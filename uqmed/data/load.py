"""From a case to its voxels."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from uqmed import io
from uqmed.data.case import Case
from uqmed.errors import InputError
from uqmed.io.scan import Limits, Scan, Source


@dataclass(frozen=True)
class LoadedCase:
    image: Scan  # modalities as channels, on the grid of the first
    label: np.ndarray | None  # on the image's grid: float32 (channel, ...) or uint8 masks (rater, ...)
    covered: np.ndarray | None  # where a label image has data; None if everywhere
    grid: Scan  # what outputs belong on: the image itself, or the whole CT that its patches were cut from


def load_case(
    case: Case, *, labels: Literal["image", "mask"] | None, classes: int = 2, limits: Limits = Limits()
) -> LoadedCase:
    """Read a case, with its labels as an image to be predicted, as masks of ``classes`` classes, or not at all."""
    if case.problem:
        raise InputError(case.problem)
    if labels and not case.labels:
        raise InputError(f"Case {case.case_id} has no label. Give it one, or leave it out.")
    grid = _stacked([io.read_image(source, limits) for source in case.images])
    label = covered = None
    if labels == "image":
        label, covered = _label_image(case.labels, grid, limits)
    elif labels == "mask":
        label = np.stack([io.read_mask(source, grid, classes, limits) for source in case.labels])
    return LoadedCase(grid, label, covered, grid)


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


def _stacked(scans: list[Scan]) -> Scan:
    first, *others = scans
    if not others:
        return first
    return replace(
        first, array=np.concatenate([first.array, *(io.resample_like(scan, first).array for scan in others)])
    )


def _label_image(sources: tuple[Source, ...], like: Scan, limits: Limits) -> tuple[np.ndarray, np.ndarray | None]:
    scans = [io.read_image(source, limits) for source in sources]
    label = np.concatenate([io.resample_like(scan, like).array for scan in scans]).astype(np.float32, copy=False)
    masks = [mask for scan in scans if (mask := io.covered(scan, like)) is not None]
    return label, np.logical_and.reduce(masks) if masks else None
