"""What the stream of patients and its audits show so far."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from uqmed.monitoring import ALARM_LEVEL, Arrival, audit
from uqmed.monitoring.drift import likely_start, log_factors, log_mean
from uqmed.results import FORMAT_VERSION
from uqmed.results.records import ARRIVAL
from uqmed.service.notes import AuditAlarm, Audits
from uqmed.structures.rows import Row


@dataclass(frozen=True)
class PromiseStatus:
    """``losses`` has one for each drawn patient, up to the last who was corrected; NaN where there is none."""

    sentence: str
    allowed: float
    losses: np.ndarray
    is_open: np.ndarray  # the correction is still to come

    @property
    def patients(self) -> int:
        return int(np.isfinite(self.losses).sum())

    @property
    def observed(self) -> float | None:
        return float(np.nanmean(self.losses)) if self.patients else None

    @property
    def at_best(self) -> np.ndarray:
        """A missing correction counts as faultless, so that no choice of which to return raises a false alarm."""
        return np.where(self.is_open, 0, self.losses)

    @cached_property
    def log_evidence(self) -> np.ndarray:
        return audit.log_evidence(self.at_best, self.allowed)

    @cached_property
    def upper_bound(self) -> float:
        """Here a missing correction counts as the worst."""
        return audit.upper_bound(np.where(self.is_open, 1, self.losses))

    @property
    def verdict(self) -> str:
        if self.log_evidence.max(initial=0) >= math.log(ALARM_LEVEL):
            return "broken"
        return "holds" if self.upper_bound <= self.allowed else "undecided"


@dataclass(frozen=True)
class Status:
    """``rows`` are each patient's first, in the order of arrival, and ``counts`` are of all cases."""

    model: str
    rows: Sequence[Row]
    counts: Counter[str]
    audits: Audits
    audit_alarm: AuditAlarm | None = None
    volunteered: int = 0
    unusable: int = 0

    @cached_property
    def arrivals(self) -> list[Arrival]:
        return [row[ARRIVAL] for row in self.rows]

    @property
    def is_drift_tested(self) -> bool:
        return all(arrival["scores"] for arrival in self.arrivals)

    @property
    def lost(self) -> int:
        """Patients whose record is gone. The evidence that they gave stays."""
        return self.arrivals[-1]["number"] - len(self.arrivals) if self.arrivals else 0

    @cached_property
    def drift_evidence(self) -> np.ndarray:
        return np.array([arrival["log_evidence"] for arrival in self.arrivals])

    @cached_property
    def drift(self) -> tuple[Arrival, Arrival] | None:
        """The patient with whom it probably began, and the one who raised the alarm."""
        alarm = next((index for index, arrival in enumerate(self.arrivals) if arrival["alarm"]), None)
        if alarm is None:
            return None
        p_values = np.array([[*arrival["p_values"].values()] for arrival in self.arrivals[: alarm + 1]])
        return self.arrivals[likely_start(np.vstack([*map(log_factors, p_values.T)]))], self.arrivals[alarm]

    @cached_property
    def drawn(self) -> list[Row]:
        return [row for row in self.rows if row.get("audit")]

    @property
    def due(self) -> list[Row]:
        return [row for row in self.drawn if row["case_id"] not in self.audits.cases]

    @cached_property
    def counted(self) -> list[Row]:
        """Those drawn, up to the last who has been corrected."""
        places = [place for place, row in enumerate(self.drawn, start=1) if row["case_id"] in self.audits.cases]
        return self.drawn[: max(places, default=0)]

    @cached_property
    def promises(self) -> dict[str, PromiseStatus]:
        cases = [self.audits.cases.get(row["case_id"]) for row in self.counted]
        is_open = np.array([case is None for case in cases], bool)
        return {
            name: PromiseStatus(
                promise.sentence,
                promise.allowed,
                np.array([case.losses.get(name, np.nan) if case else np.nan for case in cases]),
                is_open,
            )
            for name, promise in self.audits.promises.items()
        }

    @cached_property
    def audit_evidence(self) -> np.ndarray:
        """The mean over the promises, so that their chances of a false alarm do not add up."""
        curves = [promise.log_evidence for promise in self.promises.values()]
        return log_mean(np.array(curves)) if curves else np.zeros(0)

    @property
    def broken_since(self) -> int | None:
        """Where the audits now call for an alarm: the patient from whom the losses were probably too high."""
        if not len(above := np.flatnonzero(self.audit_evidence >= math.log(ALARM_LEVEL))):
            return None
        factors = np.vstack([audit.log_factors(one.at_best, one.allowed) for one in self.promises.values()])
        return self.counted[likely_start(factors[:, : above[0] + 1])][ARRIVAL]["number"]

    @cached_property
    def since(self) -> int | None:
        """The patient with whom the change probably began. The test for drift sees every patient, so it knows best."""
        return self.drift[0]["number"] if self.drift else self.audit_alarm.since if self.audit_alarm else None

    @property
    def to_recalibrate(self) -> list[Row]:
        """Patients from before a change say nothing about those after it."""
        recent = (row for row in self.drawn if row[ARRIVAL]["number"] >= (self.since or 0) and row["status"] == "ok")
        return [row for row in recent if row["case_id"] in self.audits.cases]

    @property
    def accepted_since(self) -> list[Row]:
        recent = (row for row in self.rows if row[ARRIVAL]["number"] >= (self.since or math.inf))
        return [row for row in recent if row["decision"] == "accept"]

    def as_json(self) -> dict[str, Any]:
        start, alarm = self.drift or (None, None)
        promises = {
            name: {
                key: getattr(one, key)
                for key in ("sentence", "allowed", "patients", "observed", "upper_bound", "verdict")
            }
            for name, one in self.promises.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "drift_alarm": self.drift is not None,
            "audit_alarm": self.audit_alarm is not None,
            "cases": {name: self.counts[name] for name in ("accept", "review", "error")},
            "patients": len(self.rows),
            "alarm_level": ALARM_LEVEL,
            "drift": {
                "is_tested": self.is_drift_tested,
                "evidence": latest(self.drift_evidence),
                "alarm_at_patient": alarm and alarm["number"],
                "alarm_time": alarm and alarm["time"],
                "likely_since_patient": start and start["number"],
            },
            "audit": {
                "drawn": len(self.drawn),
                "corrected": len(self.drawn) - len(self.due),
                "due": [row["case_id"] for row in self.due],
                "not_drawn": self.volunteered,
                "unusable": self.unusable,
                "evidence": latest(self.audit_evidence),
                "alarm_time": self.audit_alarm and self.audit_alarm.time,
                "promises": promises,
            },
            "accepted_since_change": [row["case_id"] for row in self.accepted_since],
        }


def latest(log_evidence: np.ndarray) -> float:
    """The evidence now, within what JSON's readers take."""
    return math.exp(min(log_evidence[-1], 700)) if len(log_evidence) else 1.0
