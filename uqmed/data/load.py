"""From a case to its voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from uqmed import io
from uqmed.data.case import Case
from uqmed.data.identity import content_digest
from uqmed.errors import InputError
from uqmed.io.channels import frame_doubts, stacked
from uqmed.io.doubts import doubts_about
from uqmed.io.masks import open_raters
from uqmed.io.outputs import output_grid
from uqmed.io.patches import inside_of, patch_grid, scaled_patch
from uqmed.io.scan import Limits, Scan, first_file
from uqmed.structures import Annotation, Mask, Structures
from uqmed.structures.masks import whole as whole_box


@dataclass(frozen=True)
class LoadedCase:
    image: Scan  # modalities as channels, on the grid of the first
    label: np.ndarray | None  # a label image on that grid: float32 (channel, ...)
    covered: np.ndarray | None  # where a label image has data; None if everywhere
    grid: Scan  # what outputs belong on: the image itself, or the whole CT that its patches were cut from
    classes: np.ndarray | None = None  # in place of ``label``: a 0 or 1 for each of a classifier's classes
    annotation: Annotation | None = None  # in place of ``label``: masks


def load_case(case: Case, *, labels: Literal["image"] | Structures | None, limits: Limits = Limits()) -> LoadedCase:
    """Read a case, with its labels as an image to be predicted, as the masks of some structures, or not at all.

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
    if case.has_image:
        grid = stacked([io.read_image(source, limits) for source in case.images], "image")
    else:
        grid = replace(output_grid(first_file(case.images[0]), limits), doubts=())  # the prediction brings those
    label = covered = annotation = None
    doubts = list(grid.doubts)
    if labels == "image":
        scans = [io.read_image(source, limits) for source in case.labels]
        label, covered = _label_image(scans, grid)
        doubts += [doubt for scan in scans for doubt in doubts_about("label", scan) + frame_doubts("label", scan, grid)]
    elif isinstance(labels, Structures):
        files = (file for source in case.labels for file in open_raters(source, limits))
        raters = [io.read_masks(file, grid, labels, case.naming) for file in files]
        annotation = _annotation(raters, labels, grid, case.is_first_label_reference)
        doubts += [doubt for rater in raters for doubt in doubts_about("label", rater)]
    grid = replace(grid, doubts=tuple(dict.fromkeys(doubts)))
    whole = LoadedCase(grid, label, covered, grid, annotation=annotation)
    return whole if case.position is None else _cut(whole, patch_grid(grid, case.position, f"case {case.case_id}"))


def case_hash(case: Case, image: Scan) -> str:
    """Of the image's voxels, or of the prediction's files where there is no image."""
    return (
        io.content_hash(image) if case.has_image or not case.images else content_digest(first_file(case.images[0]))[:16]
    )


def around_position(scan: Scan, position: Sequence[float] | None) -> LoadedCase:
    """An image in memory as a case without labels."""
    whole = LoadedCase(scan, None, None, scan)
    return whole if position is None else _cut(whole, patch_grid(scan, position, "the image"))


def _cut(whole: LoadedCase, patch: Scan) -> LoadedCase:
    ct = whole.grid
    label = None if whole.label is None else io.paste(whole.label, ct, patch)
    covered = inside_of(ct, patch) if whole.covered is None else io.paste(whole.covered[None], ct, patch)[0]
    covered = None if label is None or covered.all() else covered
    everywhere = whole_box(ct.shape)
    annotation = whole.annotation and whole.annotation.with_masks(
        lambda mask: Mask.of(io.paste(mask.within(everywhere)[None], ct, patch)[0]), patch.shape
    )
    return LoadedCase(scaled_patch(ct, patch), label, covered, ct, annotation=annotation)


def _annotation(raters: Sequence[io.Drawn], structures: Structures, grid: Scan, is_first_reference: bool) -> Annotation:
    """A lesion that nobody drew is absent, or false findings would go unscored."""
    absent = [Mask.empty(len(grid.shape)) if member.is_lesion else None for member in structures.members]
    each = [
        Annotation(
            [mask or default for mask, default in zip(rater.masks, absent, strict=True)], grid.shape, rater.ignored
        )
        for rater in raters
    ]
    if len(each) == 1:
        return each[0]
    return replace(each[0], raters=[one.masks for one in each]) if is_first_reference else Annotation.agreed(each)


def _label_image(scans: list[Scan], like: Scan) -> tuple[np.ndarray, np.ndarray | None]:
    label = np.concatenate([io.resample_like(scan, like).array for scan in scans]).astype(np.float32, copy=False)
    masks = [mask for scan in scans if (mask := io.covered(scan, like)) is not None]
    return label, np.logical_and.reduce(masks) if masks else None
