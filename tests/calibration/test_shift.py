import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf

from uqmed.calibration.shift import FEATURES, Gaussian, ShiftReference, is_shifted


def reference(distances, patients=None, **more):
    return ShiftReference(
        patients=list(range(len(distances)) if patients is None else patients), distances={FEATURES: distances}, **more
    )


def p_values(calibration, distances):
    return calibration.p_value(torch.tensor(np.asarray(distances, dtype=float))).numpy()


def batch(calibration, scores, patients):
    return calibration.test_batch(scores, np.zeros(len(scores)), patients)


def simulated(rng, count):
    """Patients who lie close have many slices, so weighing slices would make ordinary patients look far."""
    levels = rng.normal(size=count)
    patients = np.repeat(np.arange(count), np.where(levels < 0.5, 10, 1))
    return levels[patients] + 0.1 * rng.normal(size=len(patients)), patients


def test_a_p_value_is_the_rank_among_patients_who_each_weigh_one():
    calibration = reference([1, 2, 3, 4, 5], [0, 0, 0, 0, 1])
    assert p_values(calibration, [0, 3, 5, 6]) == pytest.approx([1, 2.5 / 3, 2 / 3, 1 / 3])


@pytest.mark.parametrize(("patients", "reached"), [(18, False), (19, True)])
def test_nineteen_patients_are_needed_to_flag_a_case(patients, reached):
    assert (p_values(reference(np.arange(patients)), [99])[0] <= 0.05) == reached


def test_p_values_are_valid_with_patients_of_unequal_size():
    rng = np.random.default_rng(0)
    found = np.array([p_values(reference(*simulated(rng, 39)), rng.normal(0, 1.005, 200)) for _ in range(300)])
    for level in (0.05, 0.1, 0.3):
        shares = (found <= level).mean(1)
        assert level - 0.04 < shares.mean() <= level + 3 * shares.std() / np.sqrt(len(shares))


@pytest.mark.parametrize("rounding", [1 - 1e-5, 1 + 1e-5])
def test_a_case_that_ties_with_calibration_cases_has_one_rank_on_any_processor(rounding):
    distances = np.linspace(1, 2, 30)
    assert p_values(reference(distances), distances * rounding) == pytest.approx(np.arange(31, 1, -1) / 31)
    assert batch(reference(np.ones(30)), np.full(30, rounding), np.arange(30)).far == 0


def test_the_batch_test_keeps_its_level_on_large_clean_batches():
    rng = np.random.default_rng(0)
    results = [batch(reference(*simulated(rng, 40)), *simulated(rng, 100)) for _ in range(300)]
    assert 0.01 < np.mean([result.p_value <= 0.05 for result in results]) <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 300)
    assert np.mean([result.far for result in results]) == pytest.approx(results[0].expected, rel=0.15)


def test_the_batch_test_keeps_its_level_where_calibration_had_many_slices_a_patient_and_the_batch_has_one():
    rng, patients = np.random.default_rng(0), np.arange(400) // 10
    calibrations = (reference(rng.normal(size=400), patients, expected=rng.random(400)) for _ in range(200))
    found = [one.test_batch(rng.normal(size=60), rng.random(60), np.arange(60)).p_value for one in calibrations]
    assert np.mean(np.array(found) <= 0.05) <= 0.07


def test_the_batch_test_finds_far_scans_and_harder_ones():
    rng = np.random.default_rng(0)
    calibration = reference(rng.normal(size=40), expected=rng.random(40))
    far = calibration.test_batch(rng.normal(2, 1, 30), rng.random(30), np.arange(30))
    harder = calibration.test_batch(rng.normal(size=30), rng.random(30) / 2, np.arange(30))
    assert max(far.p_value, harder.p_value) < 0.005 and (far.is_harder, harder.is_harder) == (False, True)


@pytest.mark.parametrize("patients", [19, 59])
def test_two_detectors_together_flag_no_more_ordinary_cases_than_one_and_either_finds_a_shift(patients):
    rng, flagged = np.random.default_rng(0), []

    def cases(count):
        return {FEATURES: torch.from_numpy(rng.lognormal(2, 0.3, count))}, rng.standard_t(5, (count, 17))

    def share_flagged(distances, looks):
        return is_shifted(fitted.p_value(fitted.score(fitted.with_appearance(distances, looks)))).float().mean()

    for _ in range(60):
        fitted = ShiftReference.fit(*cases(patients), np.zeros(patients), np.arange(patients))
        distances, looks = cases(200)
        others = ({FEATURES: 10 * distances[FEATURES]}, looks), (distances, looks + 8)
        flagged.append([share_flagged(distances, looks), *(share_flagged(*other) for other in others)])
    ordinary, *shifted = np.transpose(flagged)
    assert 0.02 < ordinary.mean() <= 0.05 + 2.5 * ordinary.std() / np.sqrt(60) and np.mean(shifted, 1).min() > 0.95


@pytest.mark.parametrize(("odd", "are_far"), [(0, True), (2, True), (6, False)])
def test_a_few_odd_calibration_patients_do_not_hide_a_far_scan_and_many_make_it_usual(odd, are_far):
    rng = np.random.default_rng(0)
    distances = np.concatenate([np.full(odd, 200.0), rng.lognormal(2, 0.2, 19 - odd)])
    fitted = ShiftReference.fit({FEATURES: torch.tensor(distances)}, np.zeros((19, 17)), np.zeros(19), np.arange(19))
    ordinary, far = (
        fitted.with_appearance({FEATURES: torch.tensor(scale * rng.lognormal(2, 0.2, 200))}, np.zeros((200, 17)))
        for scale in (1, 10)
    )
    assert is_shifted(fitted.p_value(fitted.score(far))).any() == (not odd)
    assert not fitted.is_far(ordinary).any() and set(fitted.is_far(far).tolist()) == {are_far}


def test_the_distance_is_the_mahalanobis_distance_under_ledoit_wolf():
    rng = np.random.default_rng(0)
    known, new = (rng.normal(size=(2, 40, 1)) + 0.5 * rng.normal(size=(2, 40, 4))) * [1, 2, 5, 10]
    oracle = LedoitWolf().fit((known - known.mean(0)) / known.std(0))
    expected = np.sqrt(oracle.mahalanobis((new - known.mean(0)) / known.std(0)))
    np.testing.assert_allclose(Gaussian.fit(known, 1e-9, 0).distance(new), expected, rtol=1e-4)
