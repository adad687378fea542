"""The pictures of a run's cases, within a budget."""

import json
import math
import zlib
from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from uqmed.metrics.observation import Observation
from uqmed.report.pictures import render
from uqmed.report.planes import ALL_RANKS
from uqmed.report.slices import Preview
from uqmed.structures.rows import Row
from uqmed.tasks.base import Bounds

Rank = tuple[float, int, str]  # the lower, the more a case matters; it ends with the case's id

_FEW_ACCEPTED, _THEIR_SHARE = 8, 0.2
_FEWEST_RANKS = 3


@dataclass
class _Shelf:
    """The kept cases of one decision, with their sizes in bytes."""

    cases: list[tuple[Rank, int]] = field(default_factory=list)
    size: int = 0
    closed_from: Rank | None = None  # the best rank that was ever dropped

    def admits(self, rank: Rank) -> bool:
        return self.closed_from is None or rank < self.closed_from

    def put(self, rank: Rank, size: int) -> None:
        insort(self.cases, (rank, size))
        self.size += size

    def remove(self, case_id: str) -> None:
        self.cases = [(rank, size) for rank, size in self.cases if rank[-1] != case_id]
        self.size = sum(size for _, size in self.cases)

    def shrink(self, trim: Callable[[str], int]) -> None:
        self.cases = [(rank, size - trim(rank[-1])) for rank, size in self.cases]
        self.size = sum(size for _, size in self.cases)

    def drop_last(self) -> str:
        self.closed_from, size = self.cases.pop()
        self.size -= size
        return self.closed_from[-1]


class Previews:
    """Collects pictures case by case.

    When room runs out, the three planes of single structures give way first: those of the accepted ones, and then
    all but each case's three worst. Beyond either limit it then keeps the cases to review with the lowest expected
    quality, and a few accepted cases that are drawn by their ids' hashes, so as to be typical. What could not be kept
    is not drawn at all.

    Args:
        max_bytes: The room that pictures may take in the page, and in memory.
        max_cases: The number of cases with pictures, which bounds the time spent on small ones.
    """

    def __init__(self, *, max_bytes: int = 25_000_000, max_cases: int = 500) -> None:
        self.max_bytes = max_bytes
        self.max_cases = max_cases
        self._kept: dict[str, Preview] = {}
        self._review, self._accepted = _Shelf(), _Shelf()
        self._ranks = ALL_RANKS  # structures of a rank below it keep their three planes

    @property
    def count(self) -> int:
        return len(self._kept)

    def add(
        self,
        case_id: str,
        observation: Observation,
        bounds: Bounds,
        affine: np.ndarray | None,
        *,
        review: bool,
        expected_quality: float | None,
        units: Sequence[Row] = (),
    ) -> None:
        """``affine`` takes a volume's voxels to RAS millimetres. A picture has none."""
        shelf, rank = self._place(case_id, review, expected_quality)
        if shelf.admits(rank):
            self._keep(shelf, rank, render(observation, bounds, affine, units, self._ranks))

    def export(self, case_id: str) -> Preview | None:
        """A case's pictures as JSON's types, if they are kept."""
        return self._kept.get(case_id)

    def restore(self, case_id: str, exported: Preview | None, *, review: bool, expected_quality: float | None) -> None:
        """Add a case of an earlier run, from what ``export`` gave."""
        shelf, rank = self._place(case_id, review, expected_quality)
        if exported is not None and shelf.admits(rank):
            self._keep(shelf, rank, exported)

    def _place(self, case_id: str, review: bool, expected_quality: float | None) -> tuple[_Shelf, Rank]:
        lot = zlib.crc32(case_id.encode(errors="replace"))
        if not review:
            return self._accepted, (0.0, lot, case_id)
        if expected_quality is None or math.isnan(expected_quality):
            expected_quality = -math.inf
        return self._review, (expected_quality, lot, case_id)

    def _keep(self, shelf: _Shelf, rank: Rank, preview: Preview) -> None:
        case_id, review, accepted = rank[-1], self._review, self._accepted
        if case_id in self._kept:
            review.remove(case_id)
            accepted.remove(case_id)
        self._kept[case_id] = preview
        shelf.put(rank, len(json.dumps(preview)) - self._trim(case_id))
        while review.size + accepted.size > self.max_bytes and (last := self._last_rank()) >= _FEWEST_RANKS:
            self._ranks = last
            review.shrink(self._trim)
            accepted.shrink(self._trim)
        while self.count > self.max_cases or review.size + accepted.size > self.max_bytes:
            few = len(accepted.cases) <= min(_FEW_ACCEPTED, _THEIR_SHARE * self.max_cases)
            spared = few and accepted.size <= _THEIR_SHARE * self.max_bytes
            del self._kept[(review if spared and review.cases else accepted).drop_last()]

    def _last_rank(self) -> int:
        if self._ranks <= _FEWEST_RANKS:
            return 0
        return max((one["rank"] for kept in self._kept.values() for one in kept.get("planes", {}).values()), default=0)

    def _trim(self, case_id: str) -> int:
        """Drop the planes that rank too low, and return the bytes that this frees."""
        planes = self._kept[case_id].get("planes", {})
        if not (dropped := {key: one for key, one in planes.items() if one["rank"] >= self._ranks}):
            return 0
        kept = {key: one for key, one in planes.items() if key not in dropped}
        self._kept[case_id] = self._kept[case_id] | {"planes": kept}
        return len(json.dumps(dropped))
