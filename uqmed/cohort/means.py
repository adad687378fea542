"""Prediction-powered means (Angelopoulos, Duchi and Zrnic 2023) and their differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

FEWEST_LABELLED = 5
_CONFIDENCE = 0.95
# A kind of failure that n patients do not show can still occur in 3 of n.
_UNSEEN_FAILURES = 3


@dataclass(frozen=True)
class Group:
    """Both arrays have an entry for each patient of the cohort: NaN outside the group, or without a label."""

    true: np.ndarray
    predicted: np.ndarray

    @property
    def is_member(self) -> np.ndarray:
        return ~np.isnan(self.predicted)

    @property
    def is_labelled(self) -> np.ndarray:
        return ~np.isnan(self.true)

    @property
    def is_unlabelled(self) -> np.ndarray:
        return self.is_member & ~self.is_labelled


class Estimate(NamedTuple):
    value: float
    variance: float
    freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        half = stdtrit(self.freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(self.variance)
        return self.value - half, self.value + half


def estimate(*groups: Group, labels_alone: bool = False) -> Estimate:
    """One group's mean, or the first's minus the second's.

    A mean is mean Y + λ · (mean F′ − mean F), from the labelled patients' true values Y and predictions F, and the
    others' predictions F′. Groups that share patients, as before and after a treatment, are corrected together.
    """
    if len(groups) == 1 or (groups[0].is_member & groups[1].is_member).any():
        return _together(groups, labels_alone)
    first, second = (_together([group], labels_alone) for group in groups)
    variance, parts = first.variance + second.variance, sum(one.variance**2 / one.freedom for one in (first, second))
    return Estimate(first.value - second.value, variance, variance**2 / parts if parts else 1)  # Welch's


def _together(groups: Sequence[Group], labels_alone: bool) -> Estimate:
    count, others = (min(getattr(group, kind).sum() for group in groups) for kind in ("is_labelled", "is_unlabelled"))
    labels, of_labels = _contrast([(group.true, group.is_labelled) for group in groups])
    own, of_own = _contrast([(group.predicted, group.is_labelled) for group in groups])
    if labels_alone or others < 2 or np.allclose(of_own, 0):
        return Estimate(labels, of_labels @ of_labels, count - 1)
    rest, of_rest = _contrast([(group.predicted, group.is_unlabelled) for group in groups])
    of_all = _contrast([(group.predicted, group.is_member) for group in groups])[1]
    weight = np.clip(of_labels @ of_own / (of_own @ of_own) / (1 + count / others), 0, 1)
    errors = np.square(of_labels - weight * of_own).sum() * (count - 1) / (count - 2)
    unseen = _UNSEEN_FAILURES * (count + others) * (of_all @ of_all) / count**2
    return Estimate(labels + weight * (rest - own), errors + weight**2 * (of_rest @ of_rest + unseen), count - 2)


def _contrast(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, np.ndarray]:
    """The mean of the chosen values, less that of any second sample, and each patient's term of its standard error."""
    value, terms = 0.0, np.zeros(len(samples[0][0]))
    for sign, (values, is_chosen) in zip((1, -1), samples, strict=False):
        mean, count = values[is_chosen].mean(), is_chosen.sum()
        value += sign * mean
        terms[is_chosen] += sign * (values[is_chosen] - mean) / np.sqrt(count * (count - 1))
    return value, terms
