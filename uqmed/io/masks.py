"""Reading labels onto the grid of their image."""

from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.io.doubts import logged
from uqmed.io.formats import Format, format_of
from uqmed.io.grids import paste, place_on_lattice, reoriented
from uqmed.io.images import read_stored
from uqmed.io.labels import picture_labels, to_classes
from uqmed.io.pictures import read_picture
from uqmed.io.refusals import check_affine, describe, reading, size_text
from uqmed.io.scan import DicomSeries, Limits, NoduleSlice, Scan, Source


def read_mask_scan(source: Source, like: Scan, classes: int, limits: Limits = Limits()) -> Scan:
    """Read a uint8 label map, with a channel for each rater in the file, on ``like``'s grid, or raise ``InputError``.

    ``classes`` counts the background. A mask is flipped and permuted to fit its image, but never interpolated.
    """
    with reading(source):
        if structures := _structure_file(source):
            from uqmed.io.dicom.structures import read_structures

            mask = read_structures(structures, like, limits)
            values = mask.array
        else:
            mask, may_be_cropped = _read_label_image(source, limits)
            values = _fit(source, mask, like, may_be_cropped)
        return logged(source, Scan(to_classes(source, values, classes), like.affine, doubts=mask.doubts))


def mask_values(source: Source, limits: Limits = Limits()) -> list[float]:
    """The distinct label values of a mask, in rising order, before they are matched to classes."""
    with reading(source):
        if structures := _structure_file(source):
            from uqmed.io.dicom.structures import structure_values

            return structure_values(structures, limits)
        return np.unique(_read_label_image(source, limits)[0].array).astype(float).tolist()


def _structure_file(source: Source) -> Path | None:
    if not isinstance(source, Path | DicomSeries) or format_of(source) is not Format.DICOM:
        return None
    from uqmed.io.dicom.grouping import structure_file

    return structure_file(source)


def _read_label_image(source: Source, limits: Limits) -> tuple[Scan, bool]:
    """Return a label image, and whether its format crops it to what was drawn."""
    if isinstance(source, Path) and format_of(source) is Format.PICTURE:
        return Scan(picture_labels(source, read_picture(source, limits))[None], np.eye(4)), False
    if isinstance(source, Path) and format_of(source) is Format.ITK:
        from uqmed.io.itk import read_itk_labels

        mask, may_be_cropped = read_itk_labels(source, limits)
        check_affine(source, mask.affine)
    else:
        mask, may_be_cropped = read_stored(source, limits), False
    if len(mask.array) > 1 and not isinstance(source, NoduleSlice):
        raise InputError(f"{describe(source)} has {len(mask.array)} channels. Save the labels as one map of classes.")
    return mask, may_be_cropped


def _fit(source: Source, mask: Scan, like: Scan, may_be_cropped: bool) -> np.ndarray:
    if (values := reoriented(mask, like)) is not None:
        return values
    if may_be_cropped and not like.is_picture and not mask.array.any():
        return np.zeros((1, *like.shape), np.uint8)  # Slicer saves an empty segmentation as one voxel, anywhere
    if may_be_cropped and place_on_lattice(mask, like):
        values = paste(mask.array, mask, like)
        if np.count_nonzero(values) == np.count_nonzero(mask.array):
            return values
    raise InputError(
        f"{describe(source)} {_mismatch(mask, like)}. "
        "Check that the two belong together, or export the mask on the image's grid."
    )


def _mismatch(mask: Scan, like: Scan) -> str:
    if mask.is_picture or sorted(mask.shape) != sorted(like.shape):
        return f"has the size {size_text(mask.shape)} and does not fit its image of {size_text(like.shape)}"
    centres = [scan.affine @ (*(np.array(scan.shape) - 1) / 2, 1) for scan in (mask, like)]
    distance = np.linalg.norm(centres[0] - centres[1])
    return f"has another origin, spacing or orientation than its image (their centres are {distance:.3g} mm apart)"
