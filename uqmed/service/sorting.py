"""Which files of the watched folders count, and which of them belong together."""

import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uqmed.data.predictions import FOLD
from uqmed.errors import InputError
from uqmed.files import digest_of
from uqmed.io.dicom.datasets import read_header, silenced
from uqmed.io.dicom_out.origin import SOFTWARE
from uqmed.io.formats import may_be_dicom, stem
from uqmed.io.refusals import reading
from uqmed.io.tree import SYSTEM_FOLDERS, visible_files
from uqmed.service.ledger import Delivery

logger = logging.getLogger(__name__)

RECEIVED = "received"  # the DICOM node's folder in the inbox
TABLE = "dataset.csv"
_DATA_SET_MARKS = (TABLE, "dataset.json", "dataset_description.json", "imagesTs")
_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".crdownload")
_PREAMBLE = 132  # bytes, by which a DICOM file is known


def signature(path: Path) -> str | None:
    """Changes with the file. None if there is no such file."""
    try:
        found = path.stat()
    except OSError:
        return None
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}" if stat.S_ISREG(found.st_mode) else None


@dataclass(frozen=True)
class Folders:
    """``predictions`` is the inbox itself where stored predictions come without images."""

    inbox: Path
    predictions: Path | None
    output: Path
    _closed: set[Path] = field(default_factory=set)

    @property
    def pairs(self) -> bool:
        return self.predictions not in (None, self.inbox)

    @property
    def roots(self) -> list[Path]:
        return [self.inbox, self.predictions] if self.predictions and self.pairs else [self.inbox]

    def _root_of(self, path: Path) -> Path | None:
        return next(filter(path.is_relative_to, reversed(self.roots)), None)

    def is_watched(self, path: Path) -> bool:
        if (root := self._root_of(path)) is None or path == root or path.name.lower().endswith(_UNFINISHED):
            return False
        is_hidden = any(name.startswith(".") or name in SYSTEM_FOLDERS for name in path.relative_to(root).parts)
        return not is_hidden and not (path.is_relative_to(self.output) and not root.is_relative_to(self.output))

    def files_below(self, folder: Path, *, deep: bool = True) -> Iterator[Path]:
        found = visible_files(folder, lambda below: deep and self._may_enter(below))
        return (path for path in found if not path.name.lower().endswith(_UNFINISHED))

    def _may_enter(self, folder: Path) -> bool:
        if folder not in self._closed and not os.access(folder, os.R_OK | os.X_OK) and folder.exists():
            self._closed.add(folder)
            logger.warning("A folder in the inbox may not be read, so its scans get no row. Check the permissions.")
        return folder != self.output

    def top(self, path: Path) -> Path | None:
        """The folder of the inbox that the file lies in, unless that is the node's or the predictions'."""
        parts = path.relative_to(self.inbox).parts if self._root_of(path) == self.inbox else ()
        return self.inbox / parts[0] if len(parts) > 1 and parts[0] != RECEIVED else None

    def data_set_of(self, path: Path) -> Path | None:
        """The nearest folder above the file that lists its own cases."""
        if self._root_of(path) != self.inbox or path.is_relative_to(self.inbox / RECEIVED):
            return None
        marks = [TABLE] if self.predictions == self.inbox else _DATA_SET_MARKS  # nnU-Net's outputs have its JSON too
        above = path.parents[: len(path.parts) - len(self.inbox.parts)]
        return next((folder for folder in above if any(os.path.lexists(folder / mark) for mark in marks)), None)

    def sort(self, path: Path) -> tuple[Delivery, str, bool]:
        """The file's delivery, its stem if that is to name a case, and whether it is DICOM."""
        is_dicom = may_be_dicom(path)
        if folder := self.data_set_of(path):
            return Delivery("data set", str(folder)), "", is_dicom
        if self.predictions and self._root_of(path) == self.predictions:
            first, *rest = path.relative_to(self.predictions).parts
            if rest and FOLD.fullmatch(first):
                first, *rest = rest
            return Delivery("prediction" if self.pairs else "output", first if rest else stem(path)), "", is_dicom
        if is_dicom or _is_stump(path):
            return _series_of(path), "", is_dicom
        return Delivery("file", str(path.with_name(stem(path)))), stem(path), False


def _is_stump(path: Path) -> bool:
    """Whether it may be the start of a slice that is named by a number."""
    size = int((signature(path) or "0").split()[0])
    return size < _PREAMBLE and re.search(r"[0-9]$", path.name) is not None


def _series_of(path: Path) -> Delivery:
    with suppress(InputError), reading(path), silenced():
        header = read_header(path)
        if header.get("Manufacturer") == SOFTWARE:
            return Delivery("own result", "")  # an archive that forwards everything would send it round for ever
        if header.get("SeriesInstanceUID"):
            return Delivery("series", digest_of(str(header.SeriesInstanceUID), str(header.get("PatientID") or "")))
    return Delivery("unsorted", str(path.parent))
