"""How well a score that needs no label finds the cases that failed."""

import numpy as np

from uqmed.metrics.statistics import Curve


def below_average(quality: np.ndarray) -> np.ndarray:
    """The failures by the rule of Abboud et al."""
    return quality < quality.mean()


def risk_coverage(doubt: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """The share of failures among the k least doubted cases, for each k. Tied cases share their failures."""
    _, tie, sizes = np.unique(doubt, return_inverse=True, return_counts=True)
    expected = np.repeat(np.bincount(tie, failed) / sizes, sizes)
    return np.cumsum(expected) / np.arange(1, len(doubt) + 1)


def detection(doubt: np.ndarray, failed: np.ndarray) -> dict[str, float]:
    """AUROC, uAUPR and AURC of a score that is higher for failures. Without both kinds of case there are none."""
    if failed.all() or not failed.any():
        return {}
    # scikit-learn's checks of its input would take most of the time of a bootstrap.
    ties = np.unique(-doubt, return_inverse=True)[1]
    bad, good = np.bincount(ties, failed), np.bincount(ties, ~failed)
    return {
        "auroc": float(good @ (bad.cumsum() - bad / 2) / (bad.sum() * good.sum())),
        "uaupr": float(bad @ (bad.cumsum() / (bad + good).cumsum()) / bad.sum()),
        "aurc": float(risk_coverage(doubt, failed).mean()),
    }


def baselines(failed: np.ndarray) -> dict[str, float]:
    """What ``detection`` is to be read against. A random score has the base rate as its uAUPR and its AURC."""
    rate = float(failed.mean())
    return {"base_rate": rate, "aurc_random": rate, "aurc_best": float(risk_coverage(failed, failed).mean())}


def risk_coverage_curve(doubt: np.ndarray, failed: np.ndarray, points: int = 200) -> Curve:
    kept = np.unique(np.linspace(1, len(doubt), points).round().astype(int))
    return {"x": (kept / len(doubt)).tolist(), "y": risk_coverage(doubt, failed)[kept - 1].tolist()}
