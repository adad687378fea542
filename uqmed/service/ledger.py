"""What the service has seen of its inbox, and what became of it."""

import json
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from uqmed.errors import InputError

Kind = Literal["file", "series", "unsorted", "data set", "output", "prediction", "own result"]

_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, signature, delivery, name, is_dicom);
CREATE INDEX IF NOT EXISTS files_of_delivery ON files (delivery);
CREATE INDEX IF NOT EXISTS files_of_name ON files (name);
CREATE INDEX IF NOT EXISTS dicom_files ON files (is_dicom) WHERE is_dicom;
CREATE TABLE IF NOT EXISTS pending (delivery PRIMARY KEY);
CREATE TABLE IF NOT EXISTS partners (prediction, delivery, PRIMARY KEY (prediction, delivery));
CREATE TABLE IF NOT EXISTS cases (case_id PRIMARY KEY, delivery, subject, stamp, prediction, entry);
CREATE INDEX IF NOT EXISTS cases_of_delivery ON cases (delivery);
CREATE INDEX IF NOT EXISTS cases_of_subject ON cases (subject);
CREATE INDEX IF NOT EXISTS cases_of_stamp ON cases (stamp);
CREATE INDEX IF NOT EXISTS cases_of_prediction ON cases (prediction);
PRAGMA user_version = {_VERSION};
"""


class Delivery(NamedTuple):
    """Files that are waited for together, and then give their cases.

    A ``file`` comes with those of the same stem, and a ``series`` from any folders. The DICOM files of one folder that
    name no series are ``unsorted``. A ``data set`` is a folder that lists its own cases. An ``output`` is a stored
    prediction that is a case by itself, while a ``prediction`` belongs to an image.
    """

    kind: Kind
    key: str

    @property
    def stored(self) -> bytes:
        return os.fsencode(f"{self.kind}:{self.key}")

    @classmethod
    def read(cls, stored: bytes) -> "Delivery":
        return cls._make(os.fsdecode(stored).split(":", 1))


class Entry(NamedTuple):
    """A case that has its row, with digests of what it was made from."""

    case_id: str
    path: str  # of its first file
    is_ok: bool
    slices: list[str]
    parts: list[str]  # the files of its stored prediction
    doubt: str
    voxels: str = ""
    contents: list[str] = []  # noqa: RUF012 (of its image's files, and of its prediction's)
    is_noted: bool = True  # else its row was about to be written, and may or may not have been
    is_retracted: bool = False
    is_queued: bool = False


class Ledger:
    """A SQLite file, so that neither time nor memory grows with the inbox. Changes count from ``commit``.

    It saves work, and is not what keeps a case from being doubled: the output folder knows each input by its content.
    """

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._run, self.commit, self.close = self._database.execute, self._database.commit, self._database.close
        try:
            self._run("PRAGMA locking_mode = EXCLUSIVE")
            version = self._run("PRAGMA user_version").fetchone()[0]
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            raise InputError(f"{path} is damaged. Delete it, and the inbox is looked through again.") from None
        if version > _VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade uqmed.")
        self._database.executescript(_SCHEMA)

    def _column(self, query: str, *values: object) -> list:
        return [row[0] for row in self._run(query, values)]

    def file(self, path: Path) -> tuple[str, Delivery] | None:
        """Its signature when it was last seen, and its delivery."""
        found = self._run("SELECT signature, delivery FROM files WHERE path = ?", [bytes(path)]).fetchone()
        return found and (found[0], Delivery.read(found[1]))

    def put_file(self, path: Path, signature: str, delivery: Delivery, name: str, is_dicom: bool) -> None:
        values = bytes(path), signature, delivery.stored, os.fsencode(name), is_dicom
        self._run("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", values)

    def remove_files(self, path: Path) -> set[Delivery]:
        """The file, or all below the folder. Gives their deliveries."""
        below = bytes(path) + os.fsencode(os.sep)
        where, values = "FROM files WHERE path = ? OR (path > ? AND path < ?)", (bytes(path), below, below + b"\xff")
        found = set(map(Delivery.read, self._column(f"SELECT delivery {where}", *values)))
        self._run(f"DELETE {where}", values)
        return found

    def files(self, delivery: Delivery) -> list[Path]:
        return _paths(self._column("SELECT path FROM files WHERE delivery = ? ORDER BY path", delivery.stored))

    def namesakes(self, name: str) -> list[Path]:
        """The latest few files with this stem."""
        return _paths(
            self._column("SELECT path FROM files WHERE name = ? ORDER BY rowid DESC LIMIT 8", os.fsencode(name))
        )

    @property
    def holds_dicom(self) -> bool:
        return bool(self._column("SELECT 1 FROM files WHERE is_dicom LIMIT 1"))

    @property
    def pending(self) -> list[Delivery]:
        return list(map(Delivery.read, self._column("SELECT delivery FROM pending")))

    def set_pending(self, delivery: Delivery, is_pending: bool) -> None:
        self._run(
            "REPLACE INTO pending VALUES (?)" if is_pending else "DELETE FROM pending WHERE delivery = ?",
            [delivery.stored],
        )

    def add_partner(self, prediction: Delivery, delivery: Delivery) -> None:
        self._run("INSERT OR IGNORE INTO partners VALUES (?, ?)", (prediction.stored, delivery.stored))

    def partners(self, prediction: Delivery) -> list[Delivery]:
        """The deliveries with an image that it would belong to."""
        found = self._column("SELECT delivery FROM partners WHERE prediction = ?", prediction.stored)
        return list(map(Delivery.read, found))

    def put_entry(self, entry: Entry, delivery: Delivery, subject: str, stamp: str, prediction: str) -> None:
        values = entry.case_id, delivery.stored, subject, stamp, prediction, json.dumps(entry._asdict())
        self._run("REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?)", values)

    def retract(self, entry: Entry) -> None:
        changed = json.dumps(entry._replace(is_ok=False, is_retracted=True)._asdict())
        self._run("UPDATE cases SET stamp = '', entry = ? WHERE case_id = ?", (changed, entry.case_id))

    def remove_entry(self, entry: Entry) -> None:
        self._run("DELETE FROM cases WHERE case_id = ?", [entry.case_id])

    def entries(self, column: Literal["case_id", "subject", "stamp", "prediction"], value: str) -> list[Entry]:
        """The latest few, the newest first."""
        return _entries(self._column(f"SELECT entry FROM cases WHERE {column} = ? ORDER BY rowid DESC LIMIT 64", value))

    def has_result(self, delivery: Delivery) -> bool:
        query = "SELECT 1 FROM cases WHERE delivery = ? AND json_extract(entry, '$.is_ok') LIMIT 1"
        return bool(self._column(query, delivery.stored))

    def failures(self, delivery: Delivery) -> list[Entry]:
        query = "SELECT entry FROM cases WHERE delivery = ? AND NOT json_extract(entry, '$.is_ok')"
        return _entries(self._column(query, delivery.stored))


def _entries(stored: Iterable[str]) -> list[Entry]:
    return [Entry(**json.loads(text)) for text in stored]


def _paths(stored: Iterable[bytes]) -> list[Path]:
    return [Path(os.fsdecode(path)) for path in stored]
