"""The ISIC challenges of 2017 and 2018 as downloaded."""

import re
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search
from uqmed.data.wording import counted

NAME = "ISIC"
_IMAGES = re.compile(
    r"ISIC-2017_(Training|Validation|Test)(?:_v2)?_Data|ISIC2018_Task1-2_(Training|Validation|Test)_Input"
)
# The official validation images differ in case mix from the training images, and nothing else is fitted on them.
_SPLITS = {"Training": "train", "Validation": "calibration", "Test": "test"}


def find(search: Search) -> list[Case] | None:
    folders = [folder for folder in search.subfolders(search.folder) if _IMAGES.fullmatch(folder.name)]
    if not folders and _IMAGES.fullmatch(search.folder.name):
        folders = [search.folder]
    if not folders:
        return None
    search.notes.append("ISIC names no patients, so each image counts as one.")
    return [case for folder in folders for case in _cases(folder, search)]


def _cases(folder: Path, search: Search) -> list[Case]:
    split = next(split for word, split in _SPLITS.items() if word in folder.name)
    truth = folder.name.replace("_Data", "_Part1_GroundTruth").replace("Task1-2", "Task1")
    truth = truth.replace("_Input", "_GroundTruth")
    images = _by_id(folder, r"(ISIC_\d+)\.(?:jpe?g|png)", search)
    masks = _by_id(folder.with_name(truth), r"(ISIC_\d+)_segmentation\.png", search)
    if search.labelled and not masks:
        search.notes.append(f"Left out for want of the folder {truth}: {counted(len(images), 'image')}.")
        return []
    return [
        Case(name, name, (image,), (masks[name],), split=split)
        if name in masks
        else Case(name, name, (image,), split=split, problem=_no_mask(name, truth) if search.labelled else None)
        for name, image in images.items()
    ]


def _by_id(folder: Path, pattern: str, search: Search) -> dict[str, Path]:
    found = {}
    # Unpacking on Windows puts the archive's folder inside another of the same name.
    for path in search.files(folder) + search.files(folder / folder.name):
        if (match := re.fullmatch(pattern, path.name, re.IGNORECASE)) and match[1] not in found:
            found[match[1]] = path
        else:
            search.skipped.append(path)
    return found


def _no_mask(name: str, truth: str) -> str:
    return f"{truth} has no {name}_segmentation.png. Restore it, or remove the image."
