"""A conformal test martingale: evidence that new patients score higher than those before them."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import special

FALSE_ALARMS = 0.05  # the chance of ever raising one
ALARM_LEVEL = 1 / FALSE_ALARMS

_SHIFTS = np.array([0.25, 0.5, 1.0, 2.0])  # in standard deviations
_HORIZON = 100  # patients, within whom half of the bet on a change is placed
_TIE = 1e-3  # as in the check for shift
_NOTHING = -1e30  # the logarithm of no stake, as a number that JSON holds


class DriftTest:
    """Ranks each score among those of calibration and all earlier ones, and bets on high ranks.

    Without drift the p-values are independent and uniform, so the evidence is a martingale that starts at 1, and
    reaches ``ALARM_LEVEL`` with a chance of at most ``FALSE_ALARMS``. So does a mean over several tests.

    Args:
        pool: The scores so far.
        stakes: Those of an earlier test that this one goes on with.

    Example:
        >>> test = DriftTest(calibration_scores)
        >>> log_evidence = test.bet(test.rank(score, random.random()), number=1)
    """

    def __init__(self, pool: Iterable[float], stakes: Sequence[float] | None = None) -> None:
        self._pool = sorted(pool)
        self.stakes = np.array(stakes or [_NOTHING] * len(_SHIFTS))  # logarithms, for each size of shift

    def rank(self, score: float, uniform: float) -> float:
        """The score's p-value, with ties broken by ``uniform``. It then joins the pool."""
        pool, reach = self._pool, _TIE * abs(score)
        below, not_above = bisect_left(pool, score - reach), bisect_right(pool, score + reach)
        p_value = (len(pool) - not_above + uniform * (1 + not_above - below)) / (len(pool) + 1)
        insort(pool, score)
        return p_value

    def bet(self, p_value: float, number: int) -> float:
        """The logarithm of the evidence after the stream's patient with this number, counted from 1."""
        unspent = _HORIZON / (number + _HORIZON)
        self.stakes = np.logaddexp(self.stakes, math.log(unspent / (number + _HORIZON - 1)))
        self.stakes += log_factors(p_value)[:, 0]
        return float(np.logaddexp(log_mean(self.stakes), math.log(unspent)))


def log_mean(logs: Sequence[float] | np.ndarray) -> np.ndarray:
    """The logarithm of the mean along the first axis, of values that are given as logarithms."""
    return np.logaddexp.reduce(logs) - math.log(len(logs))


def log_factors(p_values: np.ndarray | float) -> np.ndarray:
    """(size of shift, patient): what each p-value multiplies a stake by."""
    z = -special.ndtri(p_values * (1 - 2e-15) + 1e-15)
    return _SHIFTS[:, None] * (z - _SHIFTS[:, None] / 2)


def likely_start(factors: np.ndarray) -> int:
    """The index of the patient from whom on some bet would have won most, given log factors as (bet, patient)."""
    return factors.shape[1] - 1 - int(np.nancumsum(factors[:, ::-1], axis=1).max(0).argmax())
