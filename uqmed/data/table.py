"""Reading ``dataset.csv`` as spreadsheets save it."""

import csv
import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from uqmed.data.text_files import read_text
from uqmed.errors import InputError, listed
from uqmed.io.scan import Limits

POSITION = ("x_mm", "y_mm", "z_mm")
COLUMNS = ("image", "label", "case_id", "patient_id", "split", "site", "group", "prediction", *POSITION)
_BY_LETTERS = {column.replace("_", ""): column for column in COLUMNS}
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]  # by column, for every column of the table


@dataclass(frozen=True)
class Table:
    """Cells are text as it was written, without the spaces around it."""

    path: Path
    columns: tuple[str, ...]
    other_columns: tuple[str, ...]  # as written
    rows: tuple[Row, ...]
    problems: tuple[str, ...]  # rows that cannot be divided into the columns
    further: str = ""  # the name under which the rows hold the column that was asked for

    def family(self, name: str) -> list[str]:
        """The columns ``name``, ``name_1``, ``name_2`` and so on, in that order."""
        members = [column for column in self.columns if column.partition("_")[0] == name]
        return sorted(members, key=lambda column: int(column.partition("_")[2] or -1))


def read_table(path: Path, limits: Limits, further: str = "") -> Table:
    """A table that is read for a ``further`` column needs that, and no images."""
    lines = [f"{line}\n" for line in read_text(path, limits).split("\n")]
    start, delimiter = _find_header(lines, path, further)
    (_, header), *records = _records(lines, start, delimiter, path)
    wanted = further and (_column(further) or further)
    names = [wanted if further and _letters(cell) == _letters(further) else _column(cell) for cell in header]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise InputError(f"{path} has more than one column {listed(repeated)}. Remove or rename the others.")
    rows, problems = [], []
    for line, cells in records:
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            problems.append(
                f"Line {line} of {path.name} has {len(cells)} cells under {len(header)} column names. "
                f"Put cells that hold {delimiter!r} in double quotes."
            )
            continue
        padded = cells + [""] * len(header)
        row = Row(line, {name: cell for name, cell in zip(names, padded, strict=False) if name})
        if any("\n" in cell or "\0" in cell for cell in row.cells.values()):
            problems.append(f"A cell on line {line} of {path.name} holds a line break or a null byte. Remove it.")
        elif any(row.cells.values()):
            rows.append(row)
    others = tuple(cell for cell, name in zip(header, names, strict=True) if cell and not name)
    return Table(path, tuple(filter(None, names)), others, tuple(rows), tuple(problems), wanted)


def near_miss(column: str, written: tuple[str, ...], cutoff: float = 0.6) -> str | None:
    """The written name that was most likely meant to be ``column``."""
    by_letters = {_letters(name): name for name in written}
    matches = difflib.get_close_matches(_letters(column), by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def missing_column(path: Path, column: str, written: tuple[str, ...]) -> str:
    if guess := near_miss(column, written):
        return f"{path} has no column '{column}'. If {guess!r} is meant, rename it."
    content = {"label": "label file or class", "image": "image file"}.get(column, column)
    return f"{path} has no column '{column}'. Add one that gives each case's {content}."


def _letters(name: str) -> str:
    return re.sub(r"[\s_\-.()\[\]\ufeff\u200b]", "", name.casefold())


def _column(name: str) -> str | None:
    letters = _letters(name)
    if match := re.fullmatch(r"(image|label|prediction)([0-9]{1,4})", letters):
        return f"{match[1]}_{int(match[2])}"
    return _BY_LETTERS.get(letters)


def _find_header(lines: list[str], path: Path, further: str) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names. This passes over titles and ``sep=;``."""
    candidates = [
        (start, delimiter, cells) for delimiter in _DELIMITERS for start, cells in _first_rows(lines, delimiter)
    ]
    if not candidates:
        raise InputError(f"{path} is empty. It needs a row of column names, such as image,label, and a row a case.")

    def likeness(candidate: tuple[int, str, list[str]]) -> tuple[bool, int, bool, int, int]:
        start, _, cells = candidate
        known = set(filter(None, map(_column, cells)))
        return (
            _letters(further) in map(_letters, cells)
            if further
            else any(name.startswith(("image", "prediction")) for name in known),
            len(known),
            len(cells) > 1,
            -start,
            len(cells),
        )

    start, delimiter, cells = best = max(candidates, key=likeness)
    if not likeness(best)[0]:
        raise InputError(missing_column(path, further or "image", tuple(cell.strip()[:40] for cell in cells)))
    return start, delimiter


def _first_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        start = 0
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield start, cells
                start = reader.line_num
        except csv.Error:
            return  # with the right delimiter, the strict pass names the fault

    return islice(rows(), _ROWS_ABOVE_HEADER)


def _records(lines: list[str], start: int, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    # Strict, because a quote that is never closed would swallow all later rows unnoticed.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], start + 1
    try:
        for cells in reader:
            records.append((line, [cell.strip() for cell in cells]))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} of {path}: {error}. Check its double quotes.") from error
    return records
