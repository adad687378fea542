"""Walking a folder tree, and telling its files apart without parsing any."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.io.formats import format_by_name, may_be_dicom
from uqmed.io.scan import DicomSeries

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # full of files that are named like the images beside them


@dataclass
class FoundImages:
    """Every file of a tree: as part of a source, as a stray, or as broken, with the cause."""

    sources: list[Path | DicomSeries] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    broken: list[tuple[Path, str]] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)  # before they are grouped into series


def list_tree(folder: Path, enter: Callable[[Path], bool] = lambda folder: True) -> FoundImages:
    """``enter`` tells which folders below ``folder`` count."""
    tree = FoundImages()
    return told_apart(_walk(folder, tree, set(), enter), tree)


def told_apart(files: Iterable[Path], tree: FoundImages) -> FoundImages:
    others: list[Path] = []
    for path in files:
        (tree.dicom_files if may_be_dicom(path) else tree.sources if format_by_name(path) else others).append(path)
    # What a failed copy leaves of a slice may be too short to recognise, but it is named like its neighbours.
    patterns = {_name_pattern(path) for path in tree.dicom_files}
    for path in others:
        (tree.dicom_files if _name_pattern(path) in patterns else tree.skipped).append(path)
    return tree


def holds_dicom(folder: Path, enter: Callable[[Path], bool]) -> bool:
    return any(map(may_be_dicom, visible_files(folder, enter)))


def visible_files(folder: Path, enter: Callable[[Path], bool]) -> Iterator[Path]:
    return _walk(folder, FoundImages(), set(), enter)


def _walk(folder: Path, tree: FoundImages, ancestors: set[Path], enter: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield the visible files, through links too, and note in ``tree`` what is hidden or cannot be listed."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError as error:
        tree.broken.append((folder, f"{folder} cannot be listed: {error.strerror}. Check its permissions."))
        return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            tree.skipped.append(path)
        elif entry.is_file(follow_symlinks=False):
            yield path
        elif os.path.isdir(path):  # noqa: PTH112  (pathlib raises on a link to a place that may not be read)
            if enter(path):
                yield from _walk(path, tree, ancestors | {real}, enter)
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113
            yield path  # a dangling link fails later, under its own name
        else:  # opening a pipe would never return
            tree.skipped.append(path)


def _name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, "".join(character for character in path.name if not character.isdigit())
