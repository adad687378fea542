import numpy as np
import pytest

from uqmed.calibration import TriageRule
from uqmed.calibration.guarantees import conformal_threshold
from uqmed.calibration.triage import Outcomes, Triage
from uqmed.errors import InputError

ESCAPE = TriageRule(failure_threshold=0.5)
RATE = TriageRule(failure_threshold=0.5, failure_rate=0.1)


def fit(rule, calibration, validation=None):
    return Triage.fit(rule, validation or calibration, calibration, right_or_wrong=False)


def simulated(rng, patients, slices=10):
    """The expected quality is 0.5 + u ÷ 2. A patient fails in all slices or none, with a chance of 0.8 × (1 − u)².

    From u on, 0.8 × (1 − u)³ ÷ 3 of all cases are therefore accepted failures, and 0.8 × (1 − u)² ÷ 3 of the accepted.
    """
    u = rng.random(patients)
    quality = 1.0 * (rng.random(patients) > 0.8 * (1 - u) ** 2)
    return Outcomes(*(np.repeat(values, slices) for values in (0.5 + u / 2, quality, np.arange(patients))))


def accepted_share(triage):
    return 0.0 if triage.accept_from is None else max(2 - 2 * triage.accept_from, 0)


def outcomes(expected, quality):
    return Outcomes(np.asarray(expected, dtype=float), np.asarray(quality, dtype=float), np.arange(len(quality)))


@pytest.mark.parametrize(("patients", "alpha"), [(9, 0.1), (19, 0.05), (25, 0.1), (99, 0.1), (40, 0.5)])
def test_one_score_a_patient_gives_the_split_conformal_quantile(patients, alpha):
    scores = np.random.default_rng(0).normal(size=patients)
    expected = np.sort(scores)[int(np.ceil((patients + 1) * (1 - alpha) - 1e-9)) - 1]
    assert conformal_threshold(scores, np.arange(patients), alpha) == expected


def test_the_threshold_is_the_smallest_that_keeps_the_patients_mean_share():
    rng = np.random.default_rng(0)
    scores, patients = rng.integers(30, size=200).astype(float), rng.integers(25, size=200)

    def risk(t):
        return (1 + sum((scores[patients == one] > t).mean() for one in set(patients))) / (len(set(patients)) + 1)

    assert conformal_threshold(scores, patients, 0.2) == min(t for t in scores if risk(t) <= 0.2)
    assert conformal_threshold(scores, patients, 0.03) == np.inf


@pytest.mark.parametrize("patients", [19, 59])
def test_the_share_that_fails_and_is_accepted_keeps_to_the_escape_rate_and_is_not_far_below(patients):
    rng = np.random.default_rng(0)
    escaped = [0.8 * accepted_share(fit(ESCAPE, simulated(rng, patients))) ** 3 / 3 for _ in range(600)]
    assert 0.04 < np.mean(escaped) <= 0.05 + 2.5 * np.std(escaped) / np.sqrt(600)


def test_counting_slices_as_patients_would_break_that_promise():
    rng, escaped = np.random.default_rng(0), []
    for _ in range(300):
        cases = simulated(rng, 10)
        escaped.append(0.8 * accepted_share(fit(ESCAPE, cases._replace(patients=np.arange(100)))) ** 3 / 3)
    assert np.mean(escaped) > 0.07


@pytest.mark.parametrize(("patients", "slices", "least"), [(40, 1, 0), (400, 1, 0.7), (40, 5, 0), (1500, 2, 0.3)])
def test_a_certified_threshold_breaks_its_rate_in_at_most_delta_of_calibrations(patients, slices, least):
    rng = np.random.default_rng(0)
    shares = np.array(
        [accepted_share(fit(RATE, simulated(rng, patients, slices), simulated(rng, 100, slices))) for _ in range(150)]
    )
    assert np.mean(0.8 * shares**2 / 3 > 0.1) <= 0.1
    assert np.mean(shares > 0) >= least


@pytest.mark.parametrize("slices", [1, 30])
@pytest.mark.parametrize(("rule", "needed"), [(ESCAPE, 19), (RATE, 22)])
def test_each_rule_takes_its_number_of_flawless_patients_however_many_slices(rule, needed, slices):
    def flawless(patients):
        return Outcomes(np.ones(slices * patients), np.ones(slices * patients), np.arange(slices * patients) // slices)

    assert fit(rule, flawless(needed)).objection(1.0, "Dice") == ""
    assert f"needs {needed} calibration patients" in fit(rule, flawless(needed - 1)).objection(1.0, "Dice")


def test_a_rate_that_cannot_be_certified_gives_no_threshold():
    triage = fit(RATE, outcomes(np.linspace(0.6, 1, 30), [1, 1, 0] * 10))
    assert triage.accept_from is None and "No threshold" in triage.refusal


def test_a_model_that_mostly_fails_accepts_nothing_although_its_good_cases_can_be_told():
    triage = fit(ESCAPE, outcomes([0.1] * 20 + [0.9] * 10, [0] * 20 + [0.9] * 10))
    assert "failed on 67%" in triage.objection(0.9, "Dice")


def test_no_case_is_accepted_below_the_level_or_without_one():
    cases = outcomes(np.linspace(0, 1, 30), np.ones(30))
    assert [bool(fit(ESCAPE, cases).objection(value, "Dice")) for value in (0.49, 0.5, np.nan)] == [True, False, True]
    assert "--failure_threshold" in fit(TriageRule(), cases).objection(99, "PSNR")


def test_the_failure_that_set_the_threshold_stays_out_on_any_processor():
    triage = fit(ESCAPE, outcomes([0.9008] + [0.95] * 19, [0] + [1] * 19))
    assert "of 0.9008 is below the threshold of 0.9009" in triage.objection(0.9008 * (1 + 1e-6), "Dice")


def test_open_settings_stay_as_they_were_and_one_rule_ends_the_other():
    earlier = TriageRule(failure_threshold=0.8, failure_rate=0.2)
    assert TriageRule(failure_threshold=None, delta=0.05).after(earlier) == earlier.model_copy(update={"delta": 0.05})
    assert TriageRule(escape_rate=0.05).after(earlier).failure_rate is None
    with pytest.raises(InputError, match="Give one"):
        TriageRule(escape_rate=0.05, failure_rate=0.1).after(None)
