"""What all runs of a comparison have in common: one split, and cases that are read once."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from uqmed.data import Case
from uqmed.data.structures import spread
from uqmed.datasets import CaseReader
from uqmed.files import digest_of
from uqmed.workflow.selection import Selection


class BoundedSelection(Selection):
    """Another selection, which now gives at most ``most`` cases of a split, except to training."""

    def __init__(self, selection: Selection, most: int | None) -> None:
        self._whole, self.cohort = selection, selection.cohort
        self._most = most

    def cases(self, role: str) -> Sequence[Case]:
        cases = self._whole.cases(role)
        return spread(cases, self._most or len(cases))

    def training_cases(self) -> Sequence[Case]:
        return self._whole.training_cases()

    def digest(self, *roles: str) -> str:
        """Differs when a case, its split or one of its files does."""

        def described(case: Case) -> tuple[object, ...]:
            paths = [path for one in case.sources for path in ([one] if isinstance(one, Path) else one.files)]
            return (
                ascii(case),
                ascii(case.naming),
                [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()],
            )

        chosen = (self.training_cases() if role == "train" else self.cases(role) for role in roles)
        return digest_of([[described(case) for case in cases] for cases in chosen])


class ReadCache:
    """Remembers what readers that are built alike have read, up to a budget."""

    def __init__(self, gigabytes: float) -> None:
        self._room = gigabytes * 2**30
        self._kept: dict[tuple[object, ...], Any] = {}

    def read(self, key: tuple[object, ...], read: Callable[[], Any]) -> Any:
        if key in self._kept:
            return self._kept[key]
        result = read()
        parts = result if isinstance(result, tuple) else vars(result).values()
        self._room -= sum(part.nbytes for part in parts if torch.is_tensor(part))
        if self._room >= 0:
            self._kept[key] = result
        return result


class CachedReader:
    """Stands for a reader in a comparison's configs."""

    def __init__(self, reader: CaseReader, cache: ReadCache) -> None:
        self._reader = reader
        self._cache = cache

    def sample(self, case: Case, *, labelled: bool) -> Any:
        return self._cache.read((case.case_id, labelled), lambda: self._reader.sample(case, labelled=labelled))

    def pair(self, case: Case) -> Any:
        return self._cache.read((case.case_id,), lambda: self._reader.pair(case))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_reader"), name)
