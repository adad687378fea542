"""From a case to its voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from uqmed import io
from uqmed.data.case import Case
from uqmed.data.wording import listed
from uqmed.errors import InputError
from uqmed.io.channels import frame_doubts, stacked
from uqmed.io.doubts import doubts_about
from uqmed.io.labels import FOREGROUND_VALUES
from uqmed.io.patches import inside_of, patch_grid, scaled_patch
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
    grid = stacked([io.read_image(source, limits) for source in case.images], "image")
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
    return whole if case.position is None else _cut(whole, patch_grid(grid, case.position, f"case {case.case_id}"))


def around_position(scan: Scan, position: Sequence[float] | None) -> LoadedCase:
    """An image in memory as a case without labels."""
    whole = LoadedCase(scan, None, None, scan)
    return whole if position is None else _cut(whole, patch_grid(scan, position, "the image"))


def _cut(whole: LoadedCase, patch: Scan) -> LoadedCase:
    ct = whole.grid
    label = None if whole.label is None else io.paste(whole.label, ct, patch)
    covered = inside_of(ct, patch) if whole.covered is None else io.paste(whole.covered[None], ct, patch)[0]
    has_label_image = label is not None and label.dtype == np.float32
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
