"""The ISIC challenges of 2017 and 2018 as downloaded."""

import hashlib
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search
from uqmed.data.splits import deal
from uqmed.errors import counted

NAME = "ISIC"
_IMAGES = re.compile(
    r"ISIC-2017_(Training|Validation|Test)(?:_v2)?_Data|ISIC2018_Task1-2_(Training|Validation|Test)_Input"
)
_SPLITS = {"Training": "train", "Validation": "val", "Test": "test"}
_VAL_SHARE = 0.15


def find(search: Search) -> list[Case] | None:
    folders = [folder for folder in search.subfolders(search.folder) if _IMAGES.fullmatch(folder.name)]
    if not folders and _IMAGES.fullmatch(search.folder.name):
        folders = [search.folder]
    if not folders:
        return None
    search.notes.append("ISIC names no patients, so each image counts as one.")
    return _with_calibration([case for folder in folders for case in _cases(folder, search)], search)


def _with_calibration(cases: list[Case], search: Search) -> list[Case]:
    """The official validation images are easier than the test images, so a guarantee from them fails on those."""
    names = {split: [case.case_id for case in cases if case.split == split] for split in _SPLITS.values()}
    if not any(case.labels for case in cases if case.split == "test"):
        moved = dict.fromkeys(names["val"], "calibration")
    else:
        # By the name alone, so that an image has the same part in the whole download as in a reduced copy.
        moved = {name: "calibration" for name in names["test"] if hashlib.sha256(name.encode()).digest()[0] % 2}
        if val := round(_VAL_SHARE * len(names["train"])):
            moved |= deal(names["train"], {"train": len(names["train"]) - val, "val": val}, Counter(), seed=0)
        if search.labelled:
            search.notes.append("Half of ISIC's test images serve calibration, and 15% of its training images val.")
    return [replace(case, split=moved.get(case.case_id, case.split)) for case in cases]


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
