"""One of MedMNIST's ``.npz`` files, or any other with the same arrays."""

import zipfile
from pathlib import Path

import numpy as np

from uqmed.data.case import Case, ClassList
from uqmed.data.medmnist_classes import official_names
from uqmed.data.search import Search
from uqmed.errors import InputError, listed
from uqmed.io.npz import StoredArray
from uqmed.io.refusals import reading, size_text
from uqmed.io.scan import ArrayRow

NAME = "MedMNIST"
_SPLITS = ("train", "val", "test")
_MOST_CLASSES = 256


def find(search: Search) -> list[Case] | None:
    paths = [search.folder] if search.folder.is_file() else search.files(search.folder)
    archives = [path for path in paths if path.suffix.lower() == ".npz" and _is_medmnist(path, search)]
    if not archives:
        return None
    if len(archives) > 1:
        names = listed((path.name for path in archives), most=20)
        raise InputError(f"{search.folder} holds several data sets: {names}. Give the path of one of these files.")
    (path,) = archives
    labels = {split: _labels(path, split, search) for split in _SPLITS}
    classes = _class_list(path, list(labels.values()))
    search.notes.append("MedMNIST names no patients, so each image counts as one.")
    cases = []
    for split, rows in labels.items():
        for number, row in enumerate(rows):
            case_id, image = f"{path.stem}_{split}_{number}", ArrayRow(path, (f"{split}_images", number))
            own = tuple(classes.names[index] for index in (np.flatnonzero(row) if classes.multi_label else row))
            cases.append(Case(case_id, case_id, (image,), split=split, classes=own, class_list=classes))
    return cases


def _is_medmnist(path: Path, search: Search) -> bool:
    """A broken download is claimed too, so that the message is about it."""
    if path != search.folder and "mnist" not in path.name.lower() and not zipfile.is_zipfile(path):
        return False
    with reading(path), zipfile.ZipFile(path) as archive:
        return path == search.folder or "train_images.npy" in archive.namelist()


def _labels(path: Path, split: str, search: Search) -> np.ndarray:
    images, labels = (StoredArray(path, f"{split}_{kind}", search.limits) for kind in ("images", "labels"))
    if not 3 <= len(images.shape) <= 5 or len(labels.shape) > 2 or images.shape[0] != labels.shape[0]:
        raise InputError(
            f"{path} has {split}_images of {size_text(images.shape)} and {split}_labels of {size_text(labels.shape)}. "
            "Save a picture or a volume, and one row of labels, for each case."
        )
    values = labels.whole() if len(labels.shape) == 2 else labels.whole()[:, None]
    highest = _MOST_CLASSES - 1 if values.shape[1] == 1 else 1
    if len(unknown := values[~np.isin(values, np.arange(highest + 1))]):
        raise InputError(f"{split}_labels in {path} holds {unknown[0]:g}. Save whole numbers from 0 to {highest}.")
    return values.astype(int)


def _class_list(path: Path, labels: list[np.ndarray]) -> ClassList:
    columns, *others = {rows.shape[1] for rows in labels}
    if others:
        raise InputError(f"The splits of {path} have different numbers of labels. Save the same for each.")
    count = columns if columns > 1 else max(rows.max(initial=0) for rows in labels) + 1
    names = official_names(path.stem)
    fits = len(names) == count or (columns == 1 and len(names) > count)
    return ClassList(names if fits else tuple(map(str, range(count))), columns > 1)
