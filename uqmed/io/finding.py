"""Finding the images in a folder tree."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from uqmed.errors import InputError
from uqmed.io.formats import Format, format_of
from uqmed.io.itk_storage import data_files
from uqmed.io.nifti import nifti_files
from uqmed.io.refusals import reading
from uqmed.io.scan import DicomSeries, first_file
from uqmed.io.tree import FoundImages, list_tree


def find_images(folder: Path, enter: Callable[[Path], bool] = lambda folder: True) -> FoundImages:
    """List the images and DICOM series below ``folder``, sorted by path. No pixels are read."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    return with_series(list_tree(folder, enter))


def with_series(found: FoundImages) -> FoundImages:
    """With its DICOM files grouped, and everything in order."""
    if found.dicom_files:
        from uqmed.io.dicom.grouping import group_series

        found.sources += group_series(found)
    found.sources.sort(key=first_file)
    found.skipped.sort()
    found.broken.sort()
    return found


def source_files(source: Path | DicomSeries) -> list[Path]:
    """All files that a source consists of. One that cannot be read counts as itself, and fails when it is read."""
    if isinstance(source, DicomSeries):
        return list(source.files)
    with suppress(InputError), reading(source):
        kind = format_of(source)
        if kind is Format.NIFTI:
            return nifti_files(source)
        if kind is Format.ITK:
            return [source, *data_files(source)]
        if kind is Format.DICOM:
            from uqmed.io.dicom.grouping import series_at, structure_file

            structures = structure_file(source)
            return [structures] if structures else list(series_at(source).files)
    return sorted(list_tree(source).dicom_files) if source.is_dir() else [source]
