"""Betting on the losses of audited patients. Both results hold however often they are looked at."""

import math

import numpy as np
from scipy.optimize import brentq

from uqmed.monitoring.drift import ALARM_LEVEL, log_mean

_BETS = np.array([0.05, 0.1, 0.2, 0.4])[:, None]


def log_factors(losses: np.ndarray, allowed: float) -> np.ndarray:
    """(bet, patient): what each loss multiplies a stake by."""
    return np.log(1 - _BETS + _BETS * losses / allowed)


def log_evidence(losses: np.ndarray, allowed: float) -> np.ndarray:
    """After each patient, against a mean loss of at most ``allowed``. A loss is in [0, 1], or NaN if there is none."""
    return log_mean(np.nancumsum(log_factors(losses, allowed), axis=1))


def upper_bound(losses: np.ndarray) -> float:
    """The mean loss is below it with 95% confidence, at all times at once."""

    def excess(mean: float) -> float:
        return log_evidence(1 - losses, 1 - mean)[-1] - math.log(ALARM_LEVEL)

    highest = 1 - 1e-9
    return float(brentq(excess, 0, highest)) if len(losses) and excess(highest) > 0 else 1.0
