import numpy as np
import pytest
from scipy import stats

from uqmed.calibration import TriageRule
from uqmed.calibration.triage import Outcomes, Triage, failure_rate

RULE = TriageRule(failure_threshold=0.5)


def simulated(rng, patients, slices=10):
    """A patient fails in all slices or in none, with a chance of 0.4 × (1 − expected)².

    The rate among the cases accepted from t is therefore 0.4 × (1 − t)² ÷ 3.
    """
    expected = rng.random(patients)
    quality = 1.0 * (rng.random(patients) > 0.4 * (1 - expected) ** 2)
    return Outcomes(*(np.repeat(values, slices) for values in (expected, quality, np.arange(patients))))


def outcomes(expected, quality):
    return Outcomes(np.asarray(expected, dtype=float), np.asarray(quality, dtype=float), np.arange(len(quality)))


@pytest.mark.parametrize(("patients", "least_certified"), [(40, 0), (400, 0.5)])
def test_a_certified_threshold_breaks_its_rate_in_at_most_delta_of_calibrations(patients, least_certified):
    rng = np.random.default_rng(0)
    fits = [Triage.fit(RULE, simulated(rng, 100, 1), simulated(rng, patients)) for _ in range(200)]
    assert np.mean([fit.certified and 0.4 * (1 - fit.accept_from) ** 2 / 3 > 0.1 for fit in fits]) <= 0.1
    assert np.mean([fit.certified for fit in fits]) >= least_certified


@pytest.mark.parametrize(("patients", "certified"), [(21, False), (22, True)])
def test_certifying_takes_twenty_two_flawless_patients_however_many_slices(patients, certified):
    flawless = Outcomes(np.ones(30 * patients), np.ones(30 * patients), np.arange(30 * patients) // 30)
    assert Triage.fit(RULE, flawless, flawless).certified == certified


def test_an_uncertified_threshold_meets_the_rate_on_the_calibration_patients_and_says_so():
    cases = outcomes(np.arange(12) / 12, [0, 0, 0] + [1] * 9)
    triage = Triage.fit(RULE, cases, cases)
    assert (triage.accept_from, triage.accepted_share, triage.observed_rate[0]) == pytest.approx((2 / 12, 10 / 12, 0.1))
    assert "uncertified" in triage.approval(0.9, "Dice")
    assert "uncertified" in triage.objections(0.1, 1.0, "Dice")[0]


def test_where_every_case_fails_none_is_accepted():
    cases = outcomes(np.arange(30), np.zeros(30))
    triage = Triage.fit(RULE, cases, cases)
    assert (triage.accept_from, triage.certified, triage.observed_rate) == (None, False, None)
    assert "No expected Dice" in triage.objections(99, 1.0, "Dice")[0]


@pytest.mark.parametrize(
    ("expected", "shift_p", "count"), [(0.5, 0.06, 0), (0.49, 0.5, 1), (0.9, 0.05, 1), (0.1, 0.01, 2), (np.nan, 0.5, 1)]
)
def test_acceptance_needs_both_the_expected_quality_and_no_shift(expected, shift_p, count):
    cases = outcomes([0.5, 0.7], [1, 1])
    assert len(Triage.fit(RULE, cases, cases).objections(expected, shift_p, "Dice")) == count


@pytest.mark.parametrize(("quality", "failure"), [(np.arange(11) / 10, 0.2), ([0.3, 0.6] + [1] * 18, 0.6)])
def test_the_default_failure_is_the_twentieth_percentile_but_never_the_best_quality(quality, failure):
    cases = outcomes(quality, quality)
    assert Triage.fit(TriageRule(), cases, cases).failure_threshold == pytest.approx(failure)


@pytest.mark.parametrize("failures", [0, 3, 20])
def test_the_observed_rate_has_a_clopper_pearson_interval_over_patients(failures):
    patients = np.arange(100) // 5
    expected = (failures / 20, *stats.binomtest(failures, 20).proportion_ci())
    assert failure_rate(np.ones(100, dtype=bool), patients < failures, patients) == pytest.approx(expected)
