"""Walking a folder tree, and telling its files apart without parsing any."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.io.formats import Format, format_by_name, starts_like_dicom

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # full of files that are named like the images beside them


@dataclass
class Tree:
    image_files: list[Path] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    unlisted: list[tuple[Path, str]] = field(default_factory=list)


def list_tree(folder: Path, *, recursive: bool = True) -> Tree:
    tree = Tree()
    others: list[Path] = []
    for path in _walk(folder, tree, set(), recursive):
        kind = format_by_name(path)
        if kind is None:
            (tree.dicom_files if _may_be_dicom(path) else others).append(path)
        else:
            (tree.dicom_files if kind is Format.DICOM else tree.image_files).append(path)
    # What a failed copy leaves of a slice may be too short to recognise, but it is named like its neighbours.
    patterns = {_name_pattern(path) for path in tree.dicom_files}
    for path in others:
        (tree.dicom_files if _name_pattern(path) in patterns else tree.strays).append(path)
    return tree


def _walk(folder: Path, tree: Tree, ancestors: set[Path], recursive: bool) -> Iterator[Path]:
    """Yield the visible files, through links too, and note in ``tree`` what is hidden or cannot be listed."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError as error:
        tree.unlisted.append((folder, f"{folder} cannot be listed: {error.strerror}. Check its permissions."))
        return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            tree.strays.append(path)
        elif entry.is_file(follow_symlinks=False):
            yield path
        elif os.path.isdir(path):  # noqa: PTH112  (pathlib raises on a link to a place that may not be read)
            if recursive:
                yield from _walk(path, tree, ancestors | {real}, recursive)
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113
            yield path  # a dangling link fails later, under its own name
        else:  # opening a pipe would never return
            tree.strays.append(path)


def _may_be_dicom(path: Path) -> bool:
    is_voxel_data = path.suffix.lower() in (".raw", ".zraw", ".img")  # which can start with any bytes
    with suppress(OSError):
        return starts_like_dicom(path, needs_preamble=is_voxel_data)
    return False


def _name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, "".join(character for character in path.name if not character.isdigit())
