import numpy as np
import pytest
from scipy import stats

from uqmed.cohort.means import Group, estimate


def alone(*groups):
    return estimate(*(Group(true, true) for true in groups), labels_alone=True).interval


def labelled_first(true, count):
    return np.where(np.arange(len(true)) < count, true, np.nan)


def test_labels_alone_give_students_welchs_and_the_paired_interval():
    first, second = np.random.default_rng(0).normal([[5], [3]], [[1], [4]], (2, 12))
    assert alone(first) == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    paired = stats.ttest_rel(first, second).confidence_interval()
    assert alone(first, second) == pytest.approx(tuple(paired))
    apart = alone(np.r_[first[:7], second * np.nan], np.r_[first[:7] * np.nan, second])
    assert apart == pytest.approx(tuple(stats.ttest_ind(first[:7], second, equal_var=False).confidence_interval()))


def test_the_estimate_is_the_regression_line_at_the_mean_of_all_predictions():
    rng = np.random.default_rng(0)
    true = rng.normal(10, 2, 200)
    predicted = 1.3 * true + rng.normal(-5, 1, 200)
    line = stats.linregress(predicted[:30], true[:30])
    found = estimate(Group(labelled_first(true, 30), predicted))
    assert found.value == pytest.approx(line.intercept + line.slope * predicted.mean())


def test_groups_of_the_same_patients_give_the_mean_of_their_differences():
    rng = np.random.default_rng(0)
    true = rng.normal(100, 30, 200) + rng.normal([[5], [0]], 2, (2, 200))
    before, after = (Group(labelled_first(each, 30), each + rng.normal(0, 1, 200)) for each in true)
    expected = estimate(Group(before.true - after.true, before.predicted - after.predicted))
    assert estimate(before, after) == pytest.approx(expected)
    assert expected.variance < estimate(before, after, labels_alone=True).variance / 2


@pytest.mark.parametrize("predicted", [np.zeros(50), -np.arange(50.0)])
def test_useless_predictions_leave_the_mean_of_the_labels(predicted):
    true = labelled_first(np.arange(50.0), 20)
    assert estimate(Group(true, predicted)).value == 9.5
    assert estimate(Group(true, predicted)).interval == pytest.approx(alone(true), rel=0.03)


@pytest.mark.parametrize("failures", [0, 0.03])
def test_the_interval_covers_and_is_narrower_than_that_of_the_labels(failures):
    rng, found = np.random.default_rng(1), []
    for _ in range(1500):
        true = rng.gamma(11, 1 / 11, 500)
        predicted = true * np.where(rng.random(500) < failures, rng.uniform(0, 0.6, 500), rng.normal(0.9, 0.08, 500))
        known = labelled_first(true, 40)
        found.append([*estimate(Group(known, predicted)).interval, np.ptp(alone(known))])
    lower, upper, usual = np.transpose(found)
    assert ((lower < 1) & (upper > 1)).mean() > 0.94 and np.median((upper - lower) / usual) < 0.65
