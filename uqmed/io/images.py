"""Reading an image of any format."""

from dataclasses import replace

import numpy as np

from uqmed.errors import InputError
from uqmed.io.doubts import logged
from uqmed.io.formats import Format, format_of
from uqmed.io.nifti import read_nifti
from uqmed.io.npz import read_row
from uqmed.io.patches import read_stack
from uqmed.io.pictures import read_picture
from uqmed.io.refusals import check_affine, check_finite, reading
from uqmed.io.scan import ArrayRow, DicomSeries, Limits, NoduleSlice, PatchStack, Scan, Source


def read_image(source: Source, limits: Limits = Limits()) -> Scan:
    """Read a volume or a picture as contiguous float32, or raise ``InputError``.

    A DICOM file stands for its whole series, and a folder for the one series in it.
    """
    if isinstance(source, NoduleSlice) and source.is_label:
        raise InputError(f"{source.xml} has outlines, and no image to predict. Use a segmentation bundle.")
    with reading(source), np.errstate(over="ignore"):
        scan = read_stored(source, limits)
        array = np.require(scan.array, np.float32, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])
        check_finite(source, array)
    return logged(source, replace(scan, array=array))


def read_stored(source: Source, limits: Limits) -> Scan:
    """Read an image in the number type that its file has."""
    if isinstance(source, ArrayRow):
        return read_row(source, limits)
    if isinstance(source, PatchStack):
        return read_stack(source, limits)
    if isinstance(source, NoduleSlice):
        from uqmed.io.lidc_nodules import read_nodule_slice

        return read_nodule_slice(source, limits)
    kind = format_of(source)
    if isinstance(source, DicomSeries) or kind is Format.DICOM:
        from uqmed.io.dicom.series import read_series

        scan = read_series(source, limits)
    elif kind is Format.PICTURE:
        picture = read_picture(source, limits)
        return Scan(picture.values, np.eye(4), doubts=picture.doubts)
    elif kind is Format.NIFTI:
        scan = read_nifti(source, limits)
    else:
        from uqmed.io.itk import read_itk

        scan = read_itk(source, limits)[0]
    check_affine(source, scan.affine)
    return scan
