"""Thresholds with a guarantee over new patients."""

import math
import sys
from typing import Literal

import numpy as np
from pydantic import Field
from scipy import special, stats

from uqmed.calibration.records import case_weights
from uqmed.stored import Settings

Form = Literal["mean", "high_probability", "patient_share"]

# Lets 9 patients reach α = 0.1, although 1 ÷ 10 and 0.1 may round differently.
_SLACK = 1e-9


class Guarantee(Settings):
    """What the bounds promise about a patient's loss, a number in [0, 1] such as the share of a lesion that is missed.

    Args:
        alpha: The loss that is allowed.
        form: ``"mean"``: the mean over new patients is at most ``alpha`` (conformal risk control).
            ``"high_probability"``: so it is for this very calibration set, with probability 1 − ``delta`` (RCPS).
            ``"patient_share"``: a ``share`` of new patients each have a loss of at most ``alpha``.
        delta: The chance that this calibration does not keep a promise of the form ``"high_probability"``, or a
            ``failure_rate``.
        share: That of the form ``"patient_share"``.
        per_site: Whether each site gets thresholds of its own.
    """

    alpha: float = Field(default=0.1, gt=0, lt=1)
    form: Form = "mean"
    delta: float = Field(default=0.1, gt=0, lt=1)
    share: float = Field(default=0.9, gt=0, lt=1)
    per_site: bool = False

    @property
    def patients_needed(self) -> int:
        needed = {
            "mean": 1 / self.alpha - 1,
            "high_probability": math.log(self.delta) / math.log1p(-self.alpha),
            "patient_share": self.share / (1 - self.share),
        }[self.form]
        return max(math.ceil(min(needed, sys.maxsize) - _SLACK), 1)

    def first_safe(self, losses: np.ndarray) -> int | None:
        """The first threshold that keeps the promise, given (patient, threshold) losses that fall along each row."""
        return self._first_safe(len(losses), losses.mean(0, dtype=np.float64), self._keeps(losses).sum(0))

    def _keeps(self, losses: np.ndarray) -> np.ndarray:
        return losses <= self.alpha + _SLACK

    def _first_safe(self, patients: int, mean: np.ndarray, keeping: np.ndarray) -> int | None:
        if self.form == "mean":
            safe = (patients * mean + 1) / (patients + 1) <= self.alpha + _SLACK
        elif self.form == "high_probability":
            safe = hoeffding_bentkus(mean, patients, self.alpha) <= self.delta
        else:
            safe = keeping >= (patients + 1) * self.share - _SLACK
        return int(safe.argmax()) if safe.any() else None

    def left_out_loss(self, losses: np.ndarray) -> float | None:
        """The mean loss of each patient at the threshold that the others give; of 2,000 of them at most."""
        if len(losses) <= self.patients_needed:
            return None
        found, others = [], len(losses) - 1
        total, keeping = losses.sum(0, dtype=np.float64), self._keeps(losses).sum(0)
        for own in losses[np.unique(np.linspace(0, others, 2000).round().astype(int))]:
            index = self._first_safe(others, ((total - own) / others).clip(0), keeping - self._keeps(own))
            found.append(0.0 if index is None else own[index])
        return float(np.mean(found))

    def sentence(self, loss: str) -> str:
        """The promise in plain words. ``loss`` completes "at most 10% …"."""
        claim = f"at most {percent(self.alpha)} {loss}"
        return {
            "mean": f"On average over new patients, {claim}.",
            "high_probability": f"With {percent(1 - self.delta)} confidence: on average over new patients, {claim}.",
            "patient_share": f"For {percent(self.share)} of new patients, {claim}.",
        }[self.form]


def conformal_threshold(scores: np.ndarray, patients: np.ndarray, alpha: float) -> float:
    """The smallest t such that a new patient's expected share of scores above t is at most ``alpha``, or ∞."""
    order = np.argsort(-scores)
    allowed = alpha * (len(set(patients)) + 1) - 1 + _SLACK
    above = int(np.searchsorted(np.cumsum(case_weights(patients)[order]), allowed, side="right"))
    return math.inf if allowed < 0 else float(np.append(scores[order], -np.inf)[above])


def hoeffding_bentkus(mean: np.ndarray, count: int, level: float) -> np.ndarray:
    """A p-value against "the true mean of these losses in [0, 1] exceeds ``level``" (Bates et al. 2021)."""
    capped = np.minimum(mean, level)
    hoeffding = np.exp(-count * (special.rel_entr(capped, level) + special.rel_entr(1 - capped, 1 - level)))
    bentkus = math.e * stats.binom.cdf(np.ceil(count * mean - _SLACK), count, level)
    return np.minimum(hoeffding, bentkus)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
