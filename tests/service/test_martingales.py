"""The two tests against the formulas written out, and against simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from uqmed.monitoring import ALARM_LEVEL, audit
from uqmed.monitoring.drift import DriftTest, likely_start, log_factors


def evidence(pool, scores, rng):
    test = DriftTest(pool)
    return np.exp([test.bet(test.rank(score, rng.random()), k) for k, score in enumerate(scores, start=1)])


@pytest.mark.parametrize("levels", [1, 3, 500])
def test_p_values_are_uniform_whatever_the_ties(levels):
    rng = np.random.default_rng(0)
    scores = (1 + rng.integers(levels, size=2020)).astype(float)
    test = DriftTest(scores[:20])
    p_values = [test.rank(score * (1 + 1e-6), rng.random()) for score in scores[20:]]  # as another processor rounds
    assert stats.kstest(p_values, "uniform").pvalue > 0.01 and abs(np.corrcoef(p_values[1:], p_values[:-1])[0, 1]) < 0.1


def test_the_evidence_is_a_mixture_of_likelihood_ratios_over_sizes_and_starts():
    p_values, test = np.random.default_rng(0).random(30) ** 2, DriftTest([])
    for k, p_value in enumerate(p_values[:12], start=1):
        test.bet(p_value, k)
    test = DriftTest([], test.stakes.tolist())  # as after a restart
    found = [test.bet(p_value, k) for k, p_value in enumerate(p_values[12:], start=13)][-1]
    z, weights = stats.norm.isf(p_values), [100 / ((k + 99) * (k + 100)) for k in range(1, 31)]
    ratios = [stats.norm.pdf(z, shift) / stats.norm.pdf(z) for shift in (0.25, 0.5, 1, 2)]
    mixture = np.mean([sum(weight * ratio[start:].prod() for start, weight in enumerate(weights)) for ratio in ratios])
    assert math.exp(found) == pytest.approx(mixture + 1 - sum(weights))


def test_drift_is_seldom_imagined_and_soon_found():
    rng = np.random.default_rng(0)
    usual = [evidence(rng.normal(size=30), rng.normal(size=150), rng).max() >= ALARM_LEVEL for _ in range(150)]
    curve = evidence(rng.normal(size=30), np.append(rng.normal(size=50), rng.normal(2, size=30)), rng)
    alarm = int((curve >= ALARM_LEVEL).argmax())
    assert np.mean(usual) <= 0.05 and 50 < alarm < 65
    assert likely_start(log_factors(np.array([0.5, 0.02, 0.7, 0.9, 0.01, 0.2, 0.01]))) == 4


def test_the_audit_keeps_its_level_and_finds_a_tripled_loss():
    rng = np.random.default_rng(0)

    def alarms(rate, count):
        return np.mean([audit.log_evidence(rng.random(count) < rate, 0.1).max() >= math.log(20) for _ in range(1000)])

    assert alarms(0.1, 500) <= 0.05 and alarms(0.3, 60) == pytest.approx(0.94, abs=0.03)


def test_the_upper_bound_covers_the_mean_and_is_wider_than_one_for_a_single_look():
    samples = np.random.default_rng(0).random((200, 100)) < 0.2
    bounds = np.array([audit.upper_bound(losses.astype(float)) for losses in samples])
    single = stats.beta.ppf(0.95, samples.sum(1) + 1, 100 - samples.sum(1))
    assert np.mean(bounds >= 0.2) >= 0.95 and (bounds > single).all() and (bounds < single + 0.1).all()
    assert (
        audit.upper_bound(np.array([])) == audit.upper_bound(np.array([np.nan])) == audit.upper_bound(np.ones(5)) == 1
    )
