"""Which cases need a person."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import stats

from uqmed.calibration.guarantees import conformal_threshold, percent
from uqmed.calibration.records import case_weights, patient_means
from uqmed.errors import InputError
from uqmed.stored import Record, Settings

# A threshold keeps this distance from the case that set it, which another processor may score a last bit higher.
_TIE = 1e-4
_BETS = np.array([0.25, 0.5, 0.75, 0.95, 1.0])
_CANDIDATES = 26


class TriageRule(Settings):
    """What counts as a failure, and how many may be accepted.

    Args:
        failure_threshold: A quality (Dice, or PSNR in dB) below this is a failure. By default it is the task's level.
            In classification a failure is always a wrong answer.
        escape_rate: The share of a patient's cases that may be both failures and accepted, on average.
        failure_rate: In its place, the share of failures among the accepted cases. It takes more patients.
        delta: The chance that a threshold for ``failure_rate`` does not keep to it.

    Example:
        >>> TriageRule(failure_threshold=0.8, escape_rate=0.02)
    """

    failure_threshold: float | None = None
    escape_rate: float = Field(default=0.05, gt=0, lt=1)
    failure_rate: float | None = Field(default=None, gt=0, lt=1)
    delta: float = Field(default=0.1, gt=0, lt=1)

    def after(self, earlier: Self | None) -> Self:
        """To ask for an escape rate is to give up an earlier rate among the accepted."""
        if {"escape_rate", "failure_rate"} <= self.model_fields_set:
            raise InputError("escape_rate and failure_rate are two rules for one threshold. Give one of them.")
        rule = super().after(earlier)
        return rule.model_copy(update={"failure_rate": None}) if "escape_rate" in self.model_fields_set else rule

    @property
    def patients_needed(self) -> int:
        if self.failure_rate is None:
            return math.ceil(min(1 / self.escape_rate, 1e18) - 1 - 1e-9)
        return math.ceil(min(math.log(self.delta) / math.log1p(-self.failure_rate), 1e18))


class Outcomes(NamedTuple):
    """The expected and true quality of some cases, and their patients."""

    expected: np.ndarray
    quality: np.ndarray
    patients: np.ndarray


class Triage(Record):
    """Cases are accepted from an expected quality of ``accept_from``. Without one, ``refusal`` says why none is."""

    rule: TriageRule
    right_or_wrong: bool = False  # the quality is 1 or 0
    of_structures: bool = False  # each structure is decided, and counts, by itself
    accept_from: float | None = None
    refusal: str = ""
    failed_share: float | None = None  # of a calibration patient's cases, before triage

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.refusal if self.accept_from is None else self.rule.failure_threshold is None:
            raise ValueError("triage needs either a threshold with its failure level, or a refusal")
        return self

    @classmethod
    def fit(
        cls, rule: TriageRule, validation: Outcomes, calibration: Outcomes, *, refusal: str = "", **kind: bool
    ) -> Self:
        """``refusal`` is an objection to the model that is known already."""
        if (level := rule.failure_threshold) is None:
            refusal = "No quality is set below which a case has failed. Calibrate with --failure_threshold."
            return cls(rule=rule, refusal=refusal, **kind)
        failed, patients = calibration.quality < level, len(set(calibration.patients))
        failed_share = float(np.average(failed, weights=case_weights(calibration.patients)))
        threshold, units = math.inf, "structures" if kind.get("of_structures") else "cases"
        if patients < rule.patients_needed:
            refusal = f"Triage needs {rule.patients_needed} calibration patients, and had {patients}."
        elif failed_share > 0.5:
            refusal = f"The model failed on {failed_share:.0%} of its calibration {units}, so it accepts none."
        elif rule.failure_rate is None:
            scores = np.where(failed & (calibration.expected >= level), calibration.expected, -np.inf)
            escaping = conformal_threshold(scores, calibration.patients, rule.escape_rate)
            threshold = max(escaping + _TIE * max(abs(level), 1), level)
        else:
            threshold = _certified(rule.failure_rate, rule.delta, level, validation, calibration)
        if not refusal and threshold == math.inf:
            refusal = "No threshold keeps the failures to the allowed rate on so few patients. Calibrate on more."
        return cls(
            rule=rule,
            **kind,
            accept_from=None if refusal else threshold,
            refusal=refusal,
            failed_share=failed_share,
        )

    @property
    def units(self) -> str:
        return "structures" if self.of_structures else "cases"

    def failure_words(self, quality_name: str) -> str:
        if self.right_or_wrong:
            return "a wrong answer"
        return f"a {quality_name} below {self.rule.failure_threshold:g}{' dB' * (quality_name == 'PSNR')}"

    def sentence(self, quality_name: str) -> str:
        """The promise in plain words."""
        rule, failure = self.rule, self.failure_words(quality_name)
        if rule.failure_rate is None:
            return (
                f"On average over new patients, at most {percent(rule.escape_rate)} of {self.units} are accepted "
                f"although they have {failure}."
            )
        return (
            f"With {percent(1 - rule.delta)} confidence, at most {percent(rule.failure_rate)} of the {self.units} "
            f"that reach the threshold have {failure}."
        )

    def meets(self, expected: Any) -> Any:
        """For a number or a tensor, so that an exported graph decides as the table does. NaN meets nothing."""
        return expected >= (math.inf if self.accept_from is None else self.accept_from)

    def objection(self, expected: float, quality_name: str) -> str:
        if self.accept_from is None:
            return self.refusal
        if self.meets(expected):
            return ""
        own, threshold = _told_apart(expected, self.accept_from)
        return f"The expected {quality_name} of {own} is below the threshold of {threshold}."

    def approval(self, expected: float, quality_name: str) -> str:
        own, threshold = quality_text(expected), quality_text(self.accept_from)
        return f"The expected {quality_name} of {own} meets the threshold of {threshold}, and no shift was found."


def quality_text(quality: float | None, more_digits: int = 0) -> str:
    """Three decimals of a Dice, and two of a PSNR."""
    return f"{quality:.{more_digits + (3 if abs(quality or 0) < 2 else 2)}f}"


def _told_apart(first: float, second: float) -> tuple[str, str]:
    pairs = [(quality_text(first, digits), quality_text(second, digits)) for digits in range(15)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[-1])


def _certified(rate: float, delta: float, level: float, validation: Outcomes, calibration: Outcomes) -> float:
    """Tests ever looser thresholds, in an order that the validation patients fix, and keeps the last that passed."""
    is_one_each = len(set(calibration.patients)) == len(calibration.patients)
    fewest = min(max(0.3, 28 / len(calibration.patients)), 1) if is_one_each else 0.5
    quantiles = np.quantile(validation.expected, 1 - np.linspace(fewest, 1, _CANDIDATES))
    candidates = np.maximum(quantiles - _TIE * max(abs(level), 1), level)

    def log_wealth(cases: Outcomes) -> np.ndarray:
        """(candidate, bet)"""
        excess = (cases.expected[:, None] >= candidates) * (rate - (cases.quality < level))[:, None] / (1 - rate)
        return np.log((1 + patient_means(excess, cases.patients)[..., None] * _BETS).clip(1e-300)).sum(0)

    if is_one_each:
        accepted = calibration.expected[:, None] >= candidates
        passes = stats.binom.cdf(accepted[calibration.quality < level].sum(0), accepted.sum(0), rate) <= delta
        start = 0
    else:
        foreseen = log_wealth(validation)
        passes = log_wealth(calibration)[np.arange(_CANDIDATES), foreseen.argmax(1)] >= -math.log(delta)
        start = int(foreseen.max(1).argmax())
    return float(candidates[start:][np.logical_and.accumulate(passes[start:])].min(initial=math.inf))
