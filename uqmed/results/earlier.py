"""The folder ``earlier``, which takes whatever has to make room."""

import os
import shutil
from itertools import count
from pathlib import Path

from pydantic import JsonValue

from uqmed.results.records import Row, for_review
from uqmed.stored import StoredFile

EARLIER = "earlier"
FINISHED = ".finished"  # the first release's records
_RECOVERED = "An earlier release left this case out of the table, and its batch may not have been tested."


def free(path: Path) -> Path:
    """The path, with a number if it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    paths = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return next(candidate for candidate in paths if not os.path.lexists(candidate))


def move(path: Path, target: Path) -> None:
    if os.path.lexists(path):
        shutil.move(path, free(target))


class _Finished(StoredFile):
    key: str
    files: JsonValue
    row: Row
    preview: JsonValue


def rows_of_first_release(output_dir: Path) -> list[Row]:
    """It listed only its last run that ended in the table. The others' maps and records are still there."""
    paths = (path for path in sorted((output_dir / FINISHED).glob("[!.]*.json")) if path.stat().st_size)
    return [
        for_review(_Finished.read(path).row, _RECOVERED)
        for path in paths
        if (output_dir / "cases" / path.stem).is_dir()
    ]
