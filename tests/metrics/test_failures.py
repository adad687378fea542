import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from uqmed.metrics import failures

FAILED = np.array([False, True, False, True])


def test_detection_matches_a_worked_example():
    expected = {"auroc": 3 / 4, "uaupr": (1 + 2 / 3) / 2, "aurc": (0 + 1 / 2 + 1 / 3 + 2 / 4) / 4}
    assert failures.detection(np.arange(4), FAILED) == pytest.approx(expected)


def test_a_perfect_score_reaches_the_best_aurc():
    assert failures.detection(FAILED * 1.0, FAILED)["aurc"] == failures.baselines(FAILED)["aurc_best"]
    assert failures.baselines(FAILED)["aurc_best"] == pytest.approx((1 / 3 + 2 / 4) / 4)


def test_a_constant_score_gets_the_random_values_whatever_the_order():
    failed = np.arange(10) < 3
    assert failures.detection(np.zeros(10), failed) == pytest.approx({"auroc": 0.5, "uaupr": 0.3, "aurc": 0.3})
    assert failures.baselines(failed)["base_rate"] == failures.baselines(failed)["aurc_random"] == 0.3


@pytest.mark.parametrize("failed", [True, False])
def test_without_both_kinds_of_case_there_is_no_figure(failed):
    assert failures.detection(np.arange(4), np.full(4, failed)) == {}


def test_the_papers_failures_are_the_cases_below_the_mean():
    assert failures.below_average(np.array([0, 0.5, 0.5, 1])).tolist() == [True, False, False, False]


def test_the_curve_is_thinned_and_ends_at_the_base_rate():
    curve = failures.risk_coverage_curve(np.arange(1000), np.arange(1000) >= 900, points=20)
    assert (len(curve["x"]), curve["x"][-1], curve["y"][-1]) == (20, 1, 0.1)


@pytest.mark.parametrize("levels", [3, 1000])
def test_auroc_and_uaupr_equal_scikit_learns_with_and_without_ties(levels):
    rng = np.random.default_rng(0)
    doubt = rng.integers(levels, size=80) / levels
    failed = rng.random(80) < doubt + 0.1
    found = failures.detection(doubt, failed)
    assert found["auroc"] == pytest.approx(roc_auc_score(failed, doubt))
    assert found["uaupr"] == pytest.approx(average_precision_score(failed, doubt))
