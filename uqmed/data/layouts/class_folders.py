"""A folder of pictures for each class, with or without folders for the splits above them."""

import re
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.cells import split_named
from uqmed.data.classes import composed, with_class_list
from uqmed.data.names import storable
from uqmed.data.search import Search
from uqmed.io.formats import Format, format_by_name
from uqmed.io.scan import first_file
from uqmed.io.tree import SYSTEM_FOLDERS, list_tree

NAME = "a folder for each class"
# Folders of these names hold the halves of pairs.
_NO_CLASS = re.compile(r"(image|img|mask|label|annotation|segmentation|input|target|ground.?truth|gt)s?", re.IGNORECASE)


def find(search: Search) -> list[Case] | None:
    if not search.labelled:
        return None
    splits = {folder: split for folder in search.subfolders(search.folder) if (split := split_named(folder.name))}
    parents: dict[Path, str | None] = {**splits} or {search.folder: None}
    folders = [folder for parent in parents for folder in search.subfolders(parent)]
    if any(_NO_CLASS.fullmatch(folder.name) for folder in folders):
        return None
    trees = {folder: list_tree(folder, search.is_input) for folder in folders if folder.name not in SYSTEM_FOLDERS}
    files = [(first_file(image), folder) for folder, tree in trees.items() for image in tree.sources]
    pictures = {path: folder for path, folder in sorted(files) if _is_picture(path)}
    # Folders of scans are far more often patients than classes.
    others = len(files) - len(pictures) + sum(len(tree.dicom_files) for tree in trees.values())
    if len({folder.name for folder in pictures.values()}) < 2 or others > len(pictures):
        return None

    search.problems += [reason for tree in trees.values() for _, reason in tree.broken]
    search.skipped += [path for parent in {search.folder, *parents} for path in search.files(parent)]
    search.skipped += [path for tree in trees.values() for path in tree.skipped + tree.dicom_files]
    search.skipped += [path for path, _ in files if not _is_picture(path)]
    search.skipped.sort()
    if splits and (unused := [folder.name for folder in search.subfolders(search.folder) if folder not in splits]):
        search.notes.append(f"Left out, as they are named after no split: the folders {', '.join(unused)}.")
    search.notes.append(
        "Folders name no patients, so each picture counts as one. If a patient has several, list them in a dataset.csv."
    )
    ids = search.ids(pictures)
    return with_class_list(
        [
            Case(
                ids[path], ids[path], (path,), split=parents[folder.parent], classes=(composed(storable(folder.name)),)
            )
            for path, folder in pictures.items()
        ],
        search,
    )


def _is_picture(path: Path) -> bool:
    return format_by_name(path) is Format.PICTURE
