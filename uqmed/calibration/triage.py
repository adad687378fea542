"""Which cases need a person."""

from typing import NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy import stats

from uqmed.calibration.guarantees import hoeffding_bentkus
from uqmed.calibration.records import case_weights, sums_from
from uqmed.calibration.shift import SHIFT_LEVEL
from uqmed.stored import Record, Settings


class TriageRule(Settings):
    """What counts as a failure, and how many may be accepted.

    Args:
        failure_threshold: A quality (Dice, or PSNR in dB) at or below this is a failure. By default it is the 20th
            percentile of the validation set. In classification a failure is always a wrong answer.
        failure_rate: The share of failures that is allowed among accepted cases.
        delta: The chance that a certified threshold does not keep to that rate.
    """

    failure_threshold: float | None = None
    failure_rate: float = Field(default=0.1, gt=0, lt=1)
    delta: float = Field(default=0.1, gt=0, lt=1)


class Outcomes(NamedTuple):
    """The expected and true quality of some cases, and their patients."""

    expected: np.ndarray
    quality: np.ndarray
    patients: np.ndarray


class Triage(Record):
    """Cases are accepted from an expected quality of ``accept_from``; with ``None``, no case is."""

    failure_threshold: float
    failure_rate: float
    delta: float
    accept_from: float | None
    certified: bool
    accepted_share: float  # these two on the calibration patients
    observed_rate: tuple[float, float, float] | None  # with its 95% interval
    right_or_wrong: bool = False  # the quality is 1 or 0

    @classmethod
    def fit(
        cls, rule: TriageRule, validation: Outcomes, calibration: Outcomes, *, right_or_wrong: bool = False
    ) -> Self:
        """Learn-then-Test, in a fixed sequence from the threshold that looks safest on the validation set."""
        failure = _default_failure(validation.quality) if rule.failure_threshold is None else rule.failure_threshold
        failure = 0.0 if right_or_wrong else failure
        candidates = np.unique(np.quantile(validation.expected, np.linspace(0, 1, 101)))[::-1]
        # Of equally safe starts, the strictest, so that the sequence can only widen.
        sequence = candidates[np.argmin(_risk(candidates, validation, failure, rule.failure_rate)) :]
        risk = _risk(sequence, calibration, failure, rule.failure_rate)
        passed = np.logical_and.accumulate(
            hoeffding_bentkus(risk, len(set(calibration.patients)), rule.failure_rate) <= rule.delta
        )
        if passed.any():
            meeting = sequence[passed]
        else:
            seen = np.unique(calibration.expected)
            meeting = seen[_risk(seen, calibration, failure, rule.failure_rate) <= rule.failure_rate + 1e-12]
        accept_from = float(meeting.min()) if len(meeting) else None
        accepted = calibration.expected >= (np.inf if accept_from is None else accept_from)
        return cls(
            failure_threshold=failure,
            failure_rate=rule.failure_rate,
            delta=rule.delta,
            accept_from=accept_from,
            certified=bool(passed.any()),
            accepted_share=float(np.average(accepted, weights=case_weights(calibration.patients))),
            observed_rate=failure_rate(accepted, calibration.quality <= failure, calibration.patients),
            right_or_wrong=right_or_wrong,
        )

    def failure_words(self, quality_name: str) -> str:
        if self.right_or_wrong:
            return "a wrong answer"
        return f"a {quality_name} of {quality_text(self.failure_threshold)} or less"

    def objections(self, expected: float, shift_p: float, quality_name: str) -> list[str]:
        """Why a case needs a person. Without any, it is accepted."""
        found = []
        if shift_p <= SHIFT_LEVEL:
            found.append(f"The scan is unlike the calibration data (shift p = {shift_p:.3f}).")
        if self.accept_from is None:
            found.append(f"No expected {quality_name} kept the calibration patients' failures to the allowed rate.")
        elif not expected >= self.accept_from:  # NaN is no reason to accept
            found.append(f"The expected {quality_name} of {quality_text(expected)} is below {self._threshold}.")
        return found

    def approval(self, expected: float, quality_name: str) -> str:
        return (
            f"The expected {quality_name} of {quality_text(expected)} meets {self._threshold}, and no shift was found."
        )

    @property
    def _threshold(self) -> str:
        return f"the {'certified' if self.certified else 'uncertified'} threshold of {quality_text(self.accept_from)}"


def quality_text(quality: float | None) -> str:
    """Three decimals of a Dice, and two of a PSNR."""
    return f"{quality:.{3 if abs(quality or 0) <= 1 else 2}f}"


def failure_rate(accepted: np.ndarray, failed: np.ndarray, patients: np.ndarray) -> tuple[float, float, float] | None:
    """Among accepted cases, each patient weighing the same; with a Clopper-Pearson interval that counts patients."""
    if not accepted.any():
        return None
    rate = float(np.average(failed[accepted], weights=case_weights(patients)[accepted]))
    count = len(set(patients[accepted]))
    bad, good = rate * count, (1 - rate) * count
    low = stats.beta.ppf(0.025, bad, good + 1) if bad > 0 else 0.0
    high = stats.beta.ppf(0.975, bad + 1, good) if good > 0 else 1.0
    return rate, float(low), float(high)


def _default_failure(quality: np.ndarray) -> float:
    """The 20th percentile. Where most cases tie for the best quality, as empty masks do, only the others fail."""
    percentile, worse = float(np.quantile(quality, 0.2)), quality[quality < quality.max()]
    return float(worse.max()) if percentile == quality.max() and len(worse) else percentile


def _risk(thresholds: np.ndarray, outcomes: Outcomes, failure: float, rate: float) -> np.ndarray:
    """The patients' mean of accept × (fail − rate) + rate, which lies in [0, 1] and is at most ``rate`` when safe."""
    weights = case_weights(outcomes.patients)
    excess = ((outcomes.quality <= failure) - rate) * weights / weights.sum()
    return (sums_from(thresholds, outcomes.expected, excess) + rate).clip(0, 1)
