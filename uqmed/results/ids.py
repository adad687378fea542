"""Ids and folder names that stay with their input, and that no other input ever gets."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from uqmed.results.records import CaseRecord, Input

_DEVICE_NAMES = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?"
_Clue = tuple[str, ...] | None


def folder_name(case_id: str) -> str:
    """The id itself where any system takes it as one folder's name; else a readable part of it and a hash."""
    readable = re.sub(r"[^\w .,()+=#@-]", "_", case_id).strip(". ")
    if readable == case_id and 0 < len(case_id.encode()) <= 200 and not re.fullmatch(_DEVICE_NAMES, case_id):
        return case_id
    return f"{readable.replace('.', '_')[:40]}-{hashlib.sha256(ascii(case_id).encode()).hexdigest()[:8]}"


def folded(name: str) -> str:
    """As the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFKD", name).casefold()


class Ids:
    """Gives out the ids and folders of one run.

    Args:
        records: All that the output folder has, of any stage and model.
        taken: Ids of rows that have no record.
        folders: The names in the folder of maps, whoever made them.
    """

    def __init__(self, records: Sequence[CaseRecord], taken: Iterable[str], folders: Iterable[str]) -> None:
        self._taken = {*taken, *(record.case_id for record in records)}
        self.patients = {record.case_id: record.row["patient_id"] for record in records}
        self._patient_ids = set(self.patients.values())
        self._on_disk = set(map(folded, folders))
        self._folders = self._on_disk | {
            folded(record.row["folder"].removeprefix("cases/")) for record in records if record.files
        }
        self._given: set[str] = set()
        self._numbers = Counter[str]()
        self._by_clue: dict[_Clue, deque[str]] = defaultdict(deque)
        with_results = {record.case_id for record in records if record.is_ok}
        for record in records:
            identity, place = record.input.identity, record.input.place
            clues: list[_Clue] = [("here", identity, place), ("named", identity, record.input.name)]
            clues += [("moved", identity), ("gone", place)] if record.case_id in with_results else [("failed", place)]
            for clue in clues:
                self._by_clue[clue].append(record.case_id)

    def assign(self, inputs: Sequence[Input], names_patient: Sequence[bool]) -> list[str]:
        """Each input's earlier id, else its own name, else that with a number.

        ``names_patient`` marks the inputs whose id is their patient's too, and so must not be another patient's.
        """
        ids: dict[int, str] = {}
        # The surest clues come first for all inputs, so that a copy does not take its original's id.
        for clues in zip(*map(_clues, inputs), strict=True):
            for index, clue in enumerate(clues):
                waiting = self._by_clue.get(clue)
                while waiting and index not in ids:
                    if (case_id := waiting.popleft()) not in self._given:
                        self._given.add(ids.setdefault(index, case_id))

        def is_free(name: str, index: int) -> bool:
            is_patient = names_patient[index] and name in self._patient_ids
            return not (name in self._taken or is_patient or folded(folder_name(name)) in self._on_disk)

        for numbered in (False, True):
            for index, one in enumerate(inputs):
                if index not in ids and (numbered or is_free(one.name, index)):
                    ids[index] = self._first_free(one.name, lambda name: is_free(name, index))  # noqa: B023
                    self._taken.add(ids[index])
        return [ids[index] for index in range(len(inputs))]

    def new_folder(self, case_id: str) -> str:
        name = self._first_free(folder_name(case_id), lambda name: folded(name) not in self._folders, "~")
        self._folders.add(folded(name))
        return f"cases/{name}"

    def _first_free(self, name: str, is_free: Callable[[str], bool], separator: str = "-") -> str:
        candidate = name
        while not is_free(candidate):
            self._numbers[name + separator] += 1
            candidate = f"{name}{separator}{self._numbers[name + separator] + 1}"
        return candidate


def _clues(one: Input) -> list[_Clue]:
    failed = ("failed", one.place) if one.place else None  # a mended file takes over its error row
    if not one.identity:
        return [failed, ("gone", one.place), None, None]
    here = ("here", one.identity, one.place) if one.place else None
    return [here, ("named", one.identity, one.name), ("moved", one.identity), failed]
