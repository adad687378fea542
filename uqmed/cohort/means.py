"""Prediction-powered means (Angelopoulos, Duchi and Zrnic 2023) and their differences."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

FEWEST_LABELLED = 5
_CONFIDENCE = 0.95
# A kind of failure that n patients do not show can still occur in 3 of n.
_UNSEEN_FAILURES = 3


@dataclass(frozen=True)
class Mean:
    """An estimate whose variance is the sum of the squares of ``terms``, one for each patient, and ``allowance``."""

    value: float
    terms: np.ndarray
    allowance: float
    freedom: float

    @classmethod
    def of(cls, true: np.ndarray, predicted: np.ndarray | None = None) -> Self:
        """Both have an entry for each patient: NaN outside the group, and in ``true`` also where there is no label.

        The estimate is mean Y + λ · (mean F′ − mean F), with the labelled patients' true values Y and predictions F,
        and the others' predictions F′. Without predictions it is the mean of the labels, with Student's interval.
        """
        is_labelled, terms = ~np.isnan(true), np.zeros(len(true))
        labels, count = true[is_labelled], int(is_labelled.sum())
        errors = labels - labels.mean()
        is_other = ~is_labelled & ~np.isnan(true if predicted is None else predicted)
        if predicted is None or is_other.sum() < 2 or not np.ptp(predicted[is_labelled]):
            terms[is_labelled] = errors / np.sqrt(count * (count - 1))
            return cls(labels.mean(), terms, 0, count - 1)
        own, others = predicted[is_labelled], predicted[is_other]
        spread = own - own.mean()
        weight = np.clip(errors @ spread / (spread @ spread) / (1 + count / len(others)), 0, 1)
        terms[is_labelled] = (errors - weight * spread) / np.sqrt(count * (count - 2))
        terms[is_other] = weight * (others - others.mean()) / np.sqrt(len(others) * (len(others) - 1))
        allowance = _UNSEEN_FAILURES * weight**2 * np.nanvar(predicted, ddof=1) / count**2
        return cls(labels.mean() + weight * (others.mean() - own.mean()), terms, allowance, count - 2)

    @property
    def variance(self) -> float:
        return self.terms @ self.terms + self.allowance

    @property
    def interval(self) -> tuple[float, float]:
        half = stdtrit(self.freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(self.variance)
        return self.value - half, self.value + half

    def __sub__(self, other: "Mean") -> "Mean":
        """A patient in both groups, such as before and after a treatment, counts once, with a difference."""
        freedom = min(self.freedom, other.freedom)
        if not (self.terms * other.terms).any() and (both := self.variance + other.variance):
            freedom = both**2 / (self.variance**2 / self.freedom + other.variance**2 / other.freedom)  # Welch's
        return Mean(self.value - other.value, self.terms - other.terms, self.allowance + other.allowance, freedom)
