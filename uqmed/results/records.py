"""What an output folder remembers of each case."""

import json
from collections.abc import Iterator
from pathlib import Path

from uqmed.files import whole_file
from uqmed.stored import Record, StoredFile
from uqmed.structures.rows import Row, objected, visible

_NOT_ENDED = "The run has not ended, so its cases have not been tested as a batch. Run it again."

# What a case got when it arrived: its place in the stream of patients, and what an audit needs. They outlast its row.
ARRIVAL, AUDIT = "_arrival", "_audit"
LASTING = ("arrived", "audit", "replaces", ARRIVAL, AUDIT)


class Input(Record):
    """What tells one input from another."""

    name: str  # the id that the data gives it, which another input may have too
    identity: str  # a digest of its content; empty if that cannot be read
    place: str = ""  # a digest of where it lies


class CaseRecord(StoredFile):
    input: Input
    row: Row
    key: str = ""  # a digest of all else that the result depends on
    files: dict[str, str] = {}  # noqa: RUF012 (the digest of each map, by its path in the row's folder)
    settled: bool = False  # whether a run has ended since the case was computed

    @property
    def case_id(self) -> str:
        return self.row["case_id"]

    @property
    def is_ok(self) -> bool:
        return self.row["status"] == "ok"

    @property
    def shown(self) -> Row:
        """The row for the table. The test of the batch may still object to a case, so none is accepted before it."""
        return visible(self._decided)

    def units(self, key: str) -> list[Row]:
        """The rows of its structures or lesions."""
        shared = {name: self.row.get(name) for name in ("model", "format_version")}
        ids = {name: self.row[name] for name in ("case_id", "patient_id")}
        return [ids | visible(unit) | shared for unit in self._decided.get(key, ())]

    @property
    def _decided(self) -> Row:
        return self.row if self.settled or not self.is_ok else for_review(self.row, _NOT_ENDED)

    def text(self) -> str:
        # Pydantic's own JSON holds neither NaN nor a file name that is not UTF-8.
        return json.dumps(self.model_dump(), default=lambda numbers: numbers.tolist())

    def write(self, path: Path) -> None:
        with whole_file(path) as partial:
            partial.write_text(self.text(), encoding="ascii")


def for_review(row: Row, reason: str) -> Row:
    return objected(row, reason) | {"guarantee": ""}


def read_records(folder: Path, pattern: str = "*.json") -> dict[Path, CaseRecord]:
    return dict(each_record(folder, pattern))


def each_record(folder: Path, pattern: str = "*.json") -> Iterator[tuple[Path, CaseRecord]]:
    """A power cut can leave an empty file. Without its record a case keeps its row and maps, and is computed anew."""
    for path in sorted(folder.glob(pattern)):
        if not path.name.startswith(".") and path.exists() and path.stat().st_size:  # a service may have withdrawn it
            yield path, CaseRecord.read(path)
