"""Ids and folder names that stay with their input, and that no other input ever gets."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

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
        self._taken = set(taken)
        self.patients: dict[str, str] = {}
        self._patient_ids: set[str] = set()
        self._on_disk = set(map(folded, folders))
        self._folders = set(self._on_disk)
        self._numbers = Counter[str]()
        self._by_clue: dict[_Clue, list[str]] = defaultdict(list)
        with_results = {record.case_id for record in records if record.is_ok}
        for record in records:
            self._note(record, record.case_id in with_results)
        self.start_run()

    def start_run(self) -> None:
        """What the last run gave out, and made no record of, is free again."""
        self._given: set[str] = set()
        self._new_folders: set[str] = set()

    def _note(self, record: CaseRecord, has_results: bool) -> None:
        self._taken.add(record.case_id)
        self.patients[record.case_id] = record.row["patient_id"]
        self._patient_ids.add(record.row["patient_id"])
        if record.files:
            self._folders.add(_folder_of(record))
        for clue in _clues_to(record, has_results):
            self._by_clue[clue].append(record.case_id)

    def update(self, before: CaseRecord | None, after: CaseRecord) -> None:
        """Follow a change in the output folder, without reading it again."""
        outdated = _clues_to(before, before.is_ok) if before else []
        for clue in filter(self._by_clue.get, [*outdated, ("failed", after.input.place)]):  # of a withdrawn row too
            self._by_clue[clue] = [case_id for case_id in self._by_clue[clue] if case_id != after.case_id]
        if before and before.files:
            self._folders.discard(_folder_of(before))
        self._note(after, after.is_ok)

    def assign(self, inputs: Sequence[Input], names_patient: Sequence[bool]) -> list[str]:
        """Each input's earlier id, else its own name, else that with a number.

        ``names_patient`` marks the inputs whose id is their patient's too, and so must not be another patient's.
        """
        ids: dict[int, str] = {}
        unseen: dict[_Clue, Iterator[str]] = {}
        # The surest clues come first for all inputs, so that a copy does not take its original's id.
        for clues in zip(*map(_clues, inputs), strict=True):
            for index, clue in enumerate(clues):
                for case_id in () if index in ids else unseen.setdefault(clue, iter(self._by_clue.get(clue, ()))):
                    if case_id not in self._given:
                        self._given.add(ids.setdefault(index, case_id))
                        break

        def is_free(name: str, index: int) -> bool:
            is_taken = name in self._taken or name in self._given
            is_patient = names_patient[index] and name in self._patient_ids
            return not (is_taken or is_patient or folded(folder_name(name)) in self._on_disk)

        for numbered in (False, True):
            for index, one in enumerate(inputs):
                if index not in ids and (numbered or is_free(one.name, index)):
                    ids[index] = self._first_free(one.name, lambda name: is_free(name, index))  # noqa: B023
                    self._given.add(ids[index])
        return [ids[index] for index in range(len(inputs))]

    def new_folder(self, case_id: str) -> str:
        def is_free(name: str) -> bool:
            return folded(name) not in self._folders and folded(name) not in self._new_folders

        name = self._first_free(folder_name(case_id), is_free, "~")
        self._new_folders.add(folded(name))
        return f"cases/{name}"

    def _first_free(self, name: str, is_free: Callable[[str], bool], separator: str = "-") -> str:
        candidate = name
        while not is_free(candidate):
            self._numbers[name + separator] += 1
            candidate = f"{name}{separator}{self._numbers[name + separator] + 1}"
        return candidate


def _folder_of(record: CaseRecord) -> str:
    return folded(record.row["folder"].removeprefix("cases/"))


def _clues_to(record: CaseRecord, has_results: bool) -> list[_Clue]:
    identity, place = record.input.identity, record.input.place
    clues: list[_Clue] = [("here", identity, place), ("named", identity, record.input.name)]
    return [*clues, ("moved", identity), ("gone", place)] if has_results else [*clues, ("failed", place)]


def _clues(one: Input) -> list[_Clue]:
    failed = ("failed", one.place) if one.place else None  # a mended file takes over its error row
    if not one.identity:
        return [failed, ("gone", one.place), None, None]
    here = ("here", one.identity, one.place) if one.place else None
    return [here, ("named", one.identity, one.name), ("moved", one.identity), failed]
