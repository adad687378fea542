"""The Medical Segmentation Decathlon and nnU-Net, versions 1 and 2: a ``dataset.json`` beside ``imagesTr``."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from uqmed.data.case import Case
from uqmed.data.cells import path_in
from uqmed.data.names import ids_from_paths
from uqmed.data.naming import file_named, find_naming
from uqmed.data.search import Search
from uqmed.data.text_files import read_json
from uqmed.errors import InputError, counted, listed
from uqmed.io.formats import is_plain, stem

NAME = "Decathlon or nnU-Net"
_FOLDER = re.compile("(images|labels)(Tr|Ts)")


class _Entry(BaseModel):
    image: str | list[str]
    label: str | None = None


class _Description(BaseModel):
    modality: dict[str, object] = {}
    channel_names: dict[str, object] = {}
    file_ending: str = ""
    training: list[_Entry] | None = None
    validation: list[_Entry] = []
    test: list[_Entry | str] | None = None
    dataset: dict[str, dict[str, str | list[str]]] | None = None  # nnU-Net 2, for files that lie elsewhere

    @property
    def channels(self) -> int:
        return len(self.channel_names or self.modality)


def find(search: Search) -> list[Case] | None:
    is_file = search.folder.name.lower() == "dataset.json" and search.folder.is_file()
    if search.folder == search.prediction_dir:  # nnU-Net copies the file to its outputs
        return None
    if not (path := search.folder if is_file else file_named("dataset.json", search.folder, search)):
        return _without_description(search)
    folder = path.parent
    content = read_json(path, search.limits)
    if not ({"training", "dataset", "channel_names"} & set(content) or (folder / "imagesTr").is_dir()):
        return None
    try:
        description = _Description.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:2]))
        raise InputError(f"{path} has an unusable entry '{where}': {first['msg']}. Correct it.") from None
    parts = {
        "train": _part(description, description.training, folder, "Tr", search),
        "val": _part(description, description.validation, folder, "Tr", search),
        "test": _part(description, description.test, folder, "Ts", search),
    }
    return _joined(parts, folder, search)


def _without_description(search: Search) -> list[Case] | None:
    """A folder with ``imagesTs`` and the like, or for stored predictions one of those itself."""
    own = _FOLDER.fullmatch(search.folder.name) if search.prediction_dir else None
    if not own and not any(_FOLDER.fullmatch(one.name) for one in search.subfolders(search.folder)):
        return None
    folder = search.folder.parent if own else search.folder
    parts = {
        split: _part(_Description(), None, folder, part, search) if not own or own[2] == part else []
        for split, part in (("train", "Tr"), ("test", "Ts"))
    }
    return _joined(parts, folder, search) if any(parts.values()) else None


def _joined(parts: dict[str, list[Case]], folder: Path, search: Search) -> list[Case]:
    if search.labelled and parts["test"] and not any(case.labels for case in parts["test"]):
        search.notes.append(f"Left out for want of labels: {counted(len(parts.pop('test')), 'test image')}.")
    has_splits = any(case.labels for split in ("val", "test") for case in parts.get(split, []))
    naming = find_naming([folder], search)
    cases = [
        replace(case, split=split if has_splits else None, naming=naming, problem=_problem(case, search))
        for split, part in parts.items()
        for case in part
    ]
    return _with_patients(cases, search)


def _part(
    description: _Description,
    entries: list[_Entry] | list[_Entry | str] | None,
    folder: Path,
    part: str,
    search: Search,
) -> list[Case]:
    """The cases that the description lists or, as in nnU-Net 2, those that lie in the part's folders."""
    if entries is None and part == "Tr" and description.dataset:
        return [_named_case(name, files, folder) for name, files in description.dataset.items()]
    if entries is None and search.prediction_dir and not (folder / f"images{part}").is_dir():
        masks = filter(is_plain, search.files(folder / f"labels{part}"))
        return [Case(stem(path), stem(path), (path,), (path,), has_image=False) for path in masks]
    if entries is None:
        entries = _entries_in_folder(description, folder, part, search)
    listed_entries = [_Entry(image=entry) if isinstance(entry, str) else entry for entry in entries]
    images = [_paths(folder, entry.image) for entry in listed_entries]
    ids = ids_from_paths(paths[0] for paths in images)
    cases = []
    for entry, paths in zip(listed_entries, images, strict=True):
        beside = folder / f"labels{part}" / paths[0].name
        labels = _paths(folder, entry.label) if entry.label else (beside,) if _exists(beside) else ()
        cases.append(Case(ids[paths[0]], ids[paths[0]], _channel_files(paths, description.channels), labels))
    return sorted(cases, key=lambda case: case.case_id)


def _entries_in_folder(description: _Description, folder: Path, part: str, search: Search) -> list[_Entry]:
    names = set()
    for path in search.files(folder / f"images{part}"):
        if is_plain(path) and path.name.endswith(description.file_ending):
            names.add(re.sub(r"_[0-9]{4}$", "", stem(path)) + path.name.removeprefix(stem(path)))
        else:
            search.skipped.append(path)
    if part == "Tr" and description.channel_names:
        names |= {path.name for path in search.files(folder / "labelsTr") if is_plain(path)}
    return [_Entry(image=f"images{part}/{name}") for name in sorted(names)]


def _named_case(name: str, files: dict[str, str | list[str]], folder: Path) -> Case:
    labels = _paths(folder, files["label"]) if files.get("label") else ()
    return Case(name, name, _paths(folder, files.get("images", "")), labels)


def _paths(folder: Path, written: str | list[str]) -> tuple[Path, ...]:
    names = [written] if isinstance(written, str) else written
    if not names or not all(name.strip() and name.isprintable() for name in names):
        raise InputError(f"{folder / 'dataset.json'} lists a case with an empty or unprintable path. Correct it.")
    return tuple(path_in(folder, name.strip()) for name in names)


def _channel_files(paths: tuple[Path, ...], channels: int) -> tuple[Path, ...]:
    """nnU-Net lists ``case.nii.gz`` and stores ``case_0000.nii.gz``, ``case_0001.nii.gz`` and so on."""
    path = paths[0]
    if len(paths) > 1 or _exists(path):
        return paths

    def channel(number: int) -> Path:
        return path.parent / f"{stem(path)}_{number:04d}{path.name.removeprefix(stem(path))}"

    count = channels
    while _exists(channel(count)):
        count += 1
    files = tuple(channel(number) for number in range(count))
    return files if any(map(_exists, files)) else paths


def _problem(case: Case, search: Search) -> str | None:
    needed = case.images + (case.labels if search.labelled else ())
    if missing := [path for path in needed if isinstance(path, Path) and not _exists(path)]:
        return f"{listed(missing)} does not exist. Restore it, or remove the case from the data set."
    if search.labelled and not case.labels:
        return "The case has no label file. Restore it, or remove the case from the data set."
    return None


def _with_patients(cases: list[Case], search: Search) -> list[Case]:
    numbers = [re.fullmatch(r"hippocampus_([0-9]{3})", case.case_id) for case in cases]
    pairs = {((int(number[1]) + 1) // 2, case.split) for case, number in zip(cases, numbers, strict=True) if number}
    if cases and all(numbers) and len(pairs) == len({subject for subject, _ in pairs}):
        search.notes.append(
            "Hippocampus cases 2k-1 and 2k appear to be the two sides of one scan, so they count as one patient."
        )
        return [
            replace(case, patient_id=f"subject_{(int(number[1]) + 1) // 2:03d}")
            for case, number in zip(cases, filter(None, numbers), strict=True)
        ]
    search.notes.append("This layout names no patients, so each case counts as one. A dataset.csv can name them.")
    return cases


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (Path.is_file raises on a name that is too long)
