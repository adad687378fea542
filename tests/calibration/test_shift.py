import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score

from uqmed.calibration.autoencoder import thumbnails
from uqmed.calibration.records import Signals
from uqmed.calibration.shift import OURS, Detectors, ShiftReference


def reference(distances, patients=None):
    return ShiftReference(
        patients=list(range(len(distances)) if patients is None else patients), distances={OURS: distances}
    )


def p_values(calibration, distances):
    return calibration.p_values({OURS: np.asarray(distances, dtype=float)})[OURS]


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


def test_cases_that_tie_with_the_calibration_cases_are_not_flagged():
    distances = np.full(30, 0.123456749)
    calibration = reference(distances)
    assert p_values(calibration, distances[:1]) == 1
    assert calibration.test_batch(distances, np.arange(30)).far == 0


def test_the_batch_test_keeps_its_level_on_large_clean_batches():
    rng = np.random.default_rng(0)
    results = [reference(*simulated(rng, 40)).test_batch(*simulated(rng, 100)) for _ in range(300)]
    assert 0.01 < np.mean([result.p_value <= 0.05 for result in results]) <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 300)
    assert np.mean([result.far for result in results]) == pytest.approx(results[0].expected, rel=0.15)


def test_the_batch_test_finds_a_shifted_batch():
    rng = np.random.default_rng(0)
    assert reference(rng.normal(size=40)).test_batch(rng.normal(2, 1, 30), np.arange(30)).p_value < 1e-3


def signals(seed, shifted=False):
    rng = np.random.default_rng(seed)
    features = (rng.normal(size=(40, 1)) + 0.5 * rng.normal(size=(40, 4)) + 4 * shifted) * [1, 2, 5, 10]
    images = torch.from_numpy(rng.normal(size=(40, 1, 8, 8)) + 3 * np.arange(8) * (-1 if shifted else 1))
    return Signals({"uncertainty": rng.normal(4 * shifted, 1, 40)}, features, thumbnails(images))


@pytest.fixture(scope="module")
def detectors():
    return Detectors.fit(signals(0))


def test_our_distance_is_the_mahalanobis_distance_under_ledoit_wolf(detectors):
    known, new = signals(0).features, signals(1)
    oracle = LedoitWolf().fit((known - known.mean(0)) / known.std(0))
    expected = np.sqrt(oracle.mahalanobis((new.features - known.mean(0)) / known.std(0)))
    np.testing.assert_allclose(detectors.distances(new)[OURS], expected, rtol=0.01)


@pytest.mark.parametrize("name", [OURS, "uncertainty", "features", "autoencoder"])
def test_each_detector_finds_a_plain_shift(detectors, name):
    distances = np.concatenate([detectors.distances(signals(1, shifted))[name] for shifted in (False, True)])
    assert roc_auc_score(np.arange(80) >= 40, distances) > 0.9


@pytest.mark.parametrize("size", [(50,), (5, 70), (9, 8, 7)])
def test_any_image_gives_a_finite_thumbnail(size):
    pictures = thumbnails(torch.stack([torch.rand(3, *size), torch.zeros(3, *size)]))
    assert pictures.shape == (2, 1, 32, 32)
    assert np.isfinite(pictures).all()
