"""Finding the images in a folder tree."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.errors import InputError
from uqmed.io.formats import Format, format_of
from uqmed.io.itk_storage import data_files
from uqmed.io.nifti import nifti_files
from uqmed.io.refusals import reading
from uqmed.io.scan import DicomSeries, first_file
from uqmed.io.tree import list_tree


@dataclass
class FoundImages:
    """Every file of a tree: as part of a source, as a stray, or as broken, with the cause."""

    sources: list[Path | DicomSeries] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    broken: list[tuple[Path, str]] = field(default_factory=list)


def find_images(folder: Path, enter: Callable[[Path], bool] = lambda folder: True) -> FoundImages:
    """List the images and DICOM series below ``folder``, sorted by path. No pixels are read."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    tree = list_tree(folder, enter)
    found = FoundImages([*tree.image_files], tree.strays, tree.unlisted)
    if tree.dicom_files:
        from uqmed.io.dicom.grouping import group_series

        series, skipped, broken = group_series(tree.dicom_files)
        found.sources += series
        found.skipped += skipped
        found.broken += broken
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
