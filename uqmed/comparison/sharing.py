"""What all runs of a comparison have in common: one split, and cases that are read once."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from uqmed.data import Case
from uqmed.datasets import CaseReader
from uqmed.workflow.config import short_digest
from uqmed.workflow.selection import Selection
from uqmed.workflow.survey import spread


class BoundedSelection(Selection):
    """Another selection, which now gives at most ``most`` cases of a split, except to training."""

    def __init__(self, selection: Selection, most: int | None) -> None:
        self._whole = selection
        self._most = most

    def cases(self, role: str) -> Sequence[Case]:
        cases = self._whole.cases(role)
        return spread(cases, self._most or len(cases))

    def training_cases(self) -> Sequence[Case]:
        return self._whole.training_cases()

    def digest(self, *roles: str) -> str:
        """Differs when a case, its split or one of its files does."""

        def described(case: Case) -> tuple[object, ...]:
            sources = (*case.images, *case.labels, *filter(None, [case.prediction]))
            paths = [path for source in sources for path in ([source] if isinstance(source, Path) else source.files)]
            return ascii(case), [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]

        chosen = (self.training_cases() if role == "train" else self.cases(role) for role in roles)
        return short_digest([[described(case) for case in cases] for cases in chosen])


class ReadOnce:
    """Remembers what readers that are built alike have read, up to a budget."""

    def __init__(self, gigabytes: float) -> None:
        self._room = gigabytes * 2**30
        self._kept: dict[tuple[str, str, str], Any] = {}

    def serve(self, reader: CaseReader) -> None:
        for name in ("sample", "pair"):
            setattr(reader, name, self._remembering(getattr(reader, name)))

    def _remembering(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(read)
        def remembered(case: Case, **options: Any) -> Any:
            if (key := (read.__name__, case.case_id, repr(options))) in self._kept:
                return self._kept[key]
            result = read(case, **options)
            parts = result if isinstance(result, tuple) else vars(result).values()
            self._room -= sum(part.nbytes for part in parts if torch.is_tensor(part))
            if self._room >= 0:
                self._kept[key] = result
            return result

        return remembered
