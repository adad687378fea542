"""The names that a data set gives its label values."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from uqmed.data.search import Search
from uqmed.data.text_files import read_json
from uqmed.errors import InputError
from uqmed.structures import Structures


def file_named(name: str, folder: Path, search: Search) -> Path | None:
    """In any case of letters, as Windows and macOS would find it."""
    found = [path for path in search.files(folder) if path.name.lower() == name]
    return folder / name if folder / name in found else next(iter(found), None)


def find_naming(folders: Iterable[Path], search: Search) -> Structures | None:
    """From the first of these folders that has a ``labels.json``, or else nnU-Net's ``dataset.json``."""
    for folder in folders:
        if path := file_named("labels.json", folder, search):
            content = read_json(path, search.limits)
            return parse_naming(content["labels"] if isinstance(content.get("labels"), dict) else content, path)
        if (path := file_named("dataset.json", folder, search)) and (
            labels := read_json(path, search.limits).get("labels")
        ):
            return parse_naming(labels, path) if isinstance(labels, dict) else None
    return None


def parse_naming(labels: Mapping[str, Any], path: Path) -> Structures:
    try:
        return Structures.parse(labels)
    except ValueError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
        raise InputError(
            f'{path} cannot be used: {cause}. Write labels as in {{"1": "liver", "17": "spleen"}}.'
        ) from None
