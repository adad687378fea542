"""New patients in the order of their arrival."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from uqmed.monitoring.drift import ALARM_LEVEL, DriftTest, log_mean
from uqmed.results.records import ARRIVAL
from uqmed.structures.rows import Row

if TYPE_CHECKING:
    from uqmed.model import UncertaintyModel

_WORST = 1e30


class Arrival(TypedDict):
    """A patient's first case, and the tests' state after it. It lies in the case's record, so no kill parts them."""

    number: int
    time: str
    content: str  # a hash of the image, if known
    scores: dict[str, float]
    p_values: dict[str, float]
    stakes: dict[str, list[float]]
    log_evidence: float
    alarm: int | None  # the number of the patient who raised it


class Stream:
    """Tests for drift in two scores: the shift distance, and the expected quality with its sign turned.

    Args:
        rows: All that the model has given so far.

    Example:
        >>> stream = Stream(model, [], np.random.default_rng())
        >>> row |= stream.admit(row)
    """

    def __init__(self, model: "UncertaintyModel", rows: Iterable[Row], random: np.random.Generator) -> None:
        self._random = random
        self._patients: set[str] = set()
        self._images = {*model.manifest.fitted_on, *model.manifest.calibrated_on}
        thresholds = model.calibration.thresholds
        known = thresholds.shift.one_for_each_patient() if thresholds and thresholds.shift else (None, None)
        pools = {name: values.tolist() for name, values in _scores(*known).items()}
        self.last: Arrival | None = None
        for row in (row for row in rows if ARRIVAL in row):
            arrival: Arrival = row[ARRIVAL]
            self._patients.add(row["patient_id"])
            self._images.add(arrival["content"])
            for name, pool in pools.items():
                pool.append(arrival["scores"][name])
            if self.last is None or arrival["number"] > self.last["number"]:
                self.last = arrival
        self._tests = {name: DriftTest(pool, self.last and self.last["stakes"][name]) for name, pool in pools.items()}

    @property
    def patients(self) -> int:
        return self.last["number"] if self.last else 0

    @property
    def alarm(self) -> int | None:
        return self.last["alarm"] if self.last else None

    def admit(self, row: Row, content: str = "") -> Row:
        """What a new patient's row gains. A patient or an image that was seen before gains nothing."""
        if row["status"] != "ok" or row["patient_id"] in self._patients or (content and content in self._images):
            return {}
        self._patients.add(row["patient_id"])
        self._images.add(content)
        number, own = self.patients + 1, _scores(row.get("shift_distance"), row.get("expected_quality"))
        scores = {name: float(own[name]) if math.isfinite(own.get(name, math.nan)) else _WORST for name in self._tests}
        p_values = {name: test.rank(scores[name], self._random.random()) for name, test in self._tests.items()}
        evidence = float(log_mean([test.bet(p_values[name], number) for name, test in self._tests.items()] or [0.0]))
        self.last = Arrival(
            number=number,
            time=now(),
            content=content,
            scores=scores,
            p_values=p_values,
            stakes={name: test.stakes.tolist() for name, test in self._tests.items()},
            log_evidence=evidence,
            alarm=self.alarm or (number if evidence >= math.log(ALARM_LEVEL) else None),
        )
        return {ARRIVAL: self.last}


def _scores(distance: np.ndarray | None, expected: np.ndarray | None) -> dict[str, np.ndarray]:
    """Higher is worse."""
    found = {"shift_distance": distance, "expected_quality": None if expected is None else -expected}
    return {name: values for name, values in found.items() if values is not None}


def arrivals_among(rows: Iterable[Row]) -> list[Row]:
    """Each patient's first row, in order."""
    return sorted((row for row in rows if ARRIVAL in row), key=lambda row: row[ARRIVAL]["number"])


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
