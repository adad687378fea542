"""``cases.csv`` and its like, which users edit too. They are changed cell by cell, and never rebuilt."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from uqmed.files import WriteError, writing
from uqmed.results.records import Row

FORMAT_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Table:
    """The file as text. ``loses_edits`` turns true once a cell has been replaced that uqmed had not written.

    ``keys`` are the columns that tell its rows apart.
    """

    def __init__(self, path: Path, keys: tuple[str, ...] = ("case_id",)) -> None:
        self.path, self.keys = path, keys
        self.columns: list[str] = []
        self.loses_edits = False
        self._lines: list[list[str]] = []
        if path.exists():
            self._read(path)
        self._places = {name: place for place, name in reversed(list(enumerate(self.columns)))}
        self._index = {
            key: number for number, key in reversed(list(enumerate(zip(*map(self.column, keys), strict=True))))
        }
        if any(version.isdecimal() and int(version) > FORMAT_VERSION for version in self.column("format_version")):
            raise WriteError(f"{path} has a newer format version than {FORMAT_VERSION}. Upgrade uqmed.")

    def _read(self, path: Path) -> None:
        try:
            with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                header, *lines = list(filter(None, csv.reader(file))) or [[]]
        except (OSError, csv.Error) as error:
            raise WriteError(f"Cannot read {path}: {error}. Move it away, or choose another output_dir.") from error
        if header and not {*self.keys, "decision"} <= set(header):
            raise WriteError(
                f"{path} is a table that uqmed did not write, or was saved in another form. "
                "Save it with commas and all its columns, move it away, or choose another output_dir."
            )
        self.columns = header + [""] * (max(map(len, lines), default=0) - len(header))
        self._lines = lines

    def column(self, name: str) -> list[str]:
        return [_at(line, self._places.get(name, len(line))) for line in self._lines]

    def _key(self, row: Row) -> tuple[str, ...]:
        return tuple(cell(row[name]) for name in self.keys)

    def __contains__(self, row: Row) -> bool:
        return self._key(row) in self._index

    def replace(self, rows: Sequence[Row], before: Sequence[Row]) -> None:
        """Put one case's rows in place of those that uqmed last wrote of it."""
        earlier = {self._key(row): row for row in before}
        for row in rows:
            self.put(row, earlier.pop(self._key(row), {}))
        for row in earlier.values():
            self.remove(row)

    def put(self, row: Row, before: Row) -> None:
        """Add a row, or change those of its cells that differ from ``before``, which is what uqmed last wrote."""
        if row not in self:
            self._index[self._key(row)], before = len(self._lines), {}
            self._lines.append([])
        line = self._lines[self._index[self._key(row)]]
        for name in row | before:
            if name not in self._places:
                self._places[name] = len(self.columns)
                self.columns.append(name)
            place, old, new = self._places[name], cell(before.get(name)), cell(row.get(name))
            line += [""] * (place + 1 - len(line))
            if new != old or name not in before:
                self.loses_edits |= line[place] not in (old, new, "")
                line[place] = new

    def remove(self, row: Row) -> None:
        if (number := self._index.pop(self._key(row), None)) is not None:
            cells = zip(self.columns, self._lines[number], strict=False)
            self.loses_edits |= any(text not in ("", cell(row.get(name))) for name, text in cells)
            self._lines[number] = []

    def arrange(self, rows: Sequence[Row]) -> None:
        """Put these rows in this order, on the lines that they have. Several processes finish cases in any order."""
        names = [self._key(row) for row in rows if row in self]
        lines = [self._lines[self._index[name]] for name in names]
        for number, name, line in zip(sorted(self._index[name] for name in names), names, lines, strict=True):
            self._lines[number], self._index[name] = line, number

    def write(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(self.columns or [*self.keys, "decision"])
            writer.writerows(line + [""] * (len(self.columns) - len(line)) for line in self._lines if line)


def added_lines(path: Path, rows: Sequence[Row]) -> bytes | None:
    """The rows as they would stand at the end of the file. None if that lacks one of their columns."""
    columns: list[str] = []
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            columns = next(csv.reader(file), [])
    if not {name for row in rows for name in row} <= set(columns):
        return None
    csv.writer(text := io.StringIO()).writerows([cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode()


def append(path: Path, lines: bytes) -> None:
    """In one write. What a full disk has taken of it is cut off again."""
    with writing(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while lines:
                lines = lines[file.write(lines) :]
        except OSError:
            file.truncate(size)
            raise


def unfinished_line(path: Path) -> int | None:
    """Where a last line starts that a kill or a power cut has left without its end."""
    content = path.read_bytes() if path.exists() else b""
    return content.rindex(b"\r\n") + 2 if b"\r\n" in content and not content.endswith(b"\r\n") else None


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + value
    return f"{value:.7g}" if isinstance(value, float) else value


def cell(value: object) -> str:
    return "" if value is None else str(spreadsheet_cell(value)).encode(errors="backslashreplace").decode()


def _at(line: list[str], place: int) -> str:
    return line[place] if place < len(line) else ""
