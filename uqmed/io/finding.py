"""Finding the images in a folder tree."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.errors import InputError
from uqmed.io.detached import data_files
from uqmed.io.formats import Format, format_by_name, format_of, starts_like_dicom
from uqmed.io.nifti import nifti_files
from uqmed.io.refusals import reading
from uqmed.io.scan import DicomSeries, Source

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # full of files that are named like the images beside them


@dataclass
class FoundImages:
    """Every file of a tree: as part of a source, as a stray, or as broken, with the cause."""

    sources: list[Source] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    broken: list[tuple[Path, str]] = field(default_factory=list)


def find_images(folder: Path) -> FoundImages:
    """List the images and DICOM series below ``folder``, sorted by path. No pixels are read."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    found = FoundImages()
    dicom_files, others = [], []
    for path in _walk(folder, found, set()):
        kind = format_by_name(path)
        if kind is None or kind is Format.DICOM:
            (dicom_files if kind or _may_be_dicom(path) else others).append(path)
        else:
            found.sources.append(path)
    # What is left of a slice after a failed copy is too short to tell, but its neighbours give it away.
    patterns = {_name_pattern(path) for path in dicom_files}
    for path in others:
        (dicom_files if _name_pattern(path) in patterns else found.skipped).append(path)
    if dicom_files:
        from uqmed.io.dicom.grouping import group_series

        series, skipped, broken = group_series(dicom_files)
        found.sources += series
        found.skipped += skipped
        found.broken += broken
    found.sources.sort(key=lambda source: source.files[0] if isinstance(source, DicomSeries) else source)
    found.skipped.sort()
    found.broken.sort()
    return found


def source_files(source: Source) -> list[Path]:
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
    return sorted(path for path in source.rglob("*") if path.is_file()) if source.is_dir() else [source]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _walk(folder: Path, found: FoundImages, ancestors: set[Path]) -> Iterator[Path]:
    """Yield the visible files, through links too, and note in ``found`` what is hidden or cannot be listed."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError as error:
        found.broken.append((folder, f"{folder} cannot be listed: {error.strerror}. Check its permissions."))
        return
    for entry in entries:
        path = folder / entry.name
        if is_hidden(entry.name):
            found.skipped.append(path)
        elif os.path.isdir(entry):  # noqa: PTH112 (the entry's own method raises on a loop of links)
            yield from _walk(path, found, ancestors | {real})
        elif path.is_file() or not path.exists():
            yield path
        else:  # opening a pipe would never return
            found.skipped.append(path)


def _may_be_dicom(path: Path) -> bool:
    if path.suffix.lower() in (".raw", ".zraw", ".img"):  # voxels, which can start with any bytes
        with suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    with suppress(OSError):
        return starts_like_dicom(path)
    return False


def _name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, "".join(character for character in path.name if not character.isdigit())
