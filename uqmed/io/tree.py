"""Walking a folder tree, and telling its files apart without parsing any."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.io.formats import format_by_name, may_be_dicom

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # full of files that are named like the images beside them


@dataclass
class Tree:
    image_files: list[Path] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    unlisted: list[tuple[Path, str]] = field(default_factory=list)


def list_tree(folder: Path, enter: Callable[[Path], bool] = lambda folder: True) -> Tree:
    """``enter`` tells which folders below ``folder`` count."""
    tree = Tree()
    others: list[Path] = []
    for path in _walk(folder, tree, set(), enter):
        (tree.dicom_files if may_be_dicom(path) else tree.image_files if format_by_name(path) else others).append(path)
    # What a failed copy leaves of a slice may be too short to recognise, but it is named like its neighbours.
    patterns = {_name_pattern(path) for path in tree.dicom_files}
    for path in others:
        (tree.dicom_files if _name_pattern(path) in patterns else tree.strays).append(path)
    return tree


def holds_dicom(folder: Path, enter: Callable[[Path], bool]) -> bool:
    return any(map(may_be_dicom, _walk(folder, Tree(), set(), enter)))


def _walk(folder: Path, tree: Tree, ancestors: set[Path], enter: Callable[[Path], bool]) -> Iterator[Path]:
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
            if enter(path):
                yield from _walk(path, tree, ancestors | {real}, enter)
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113
            yield path  # a dangling link fails later, under its own name
        else:  # opening a pipe would never return
            tree.strays.append(path)


def _name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, "".join(character for character in path.name if not character.isdigit())
