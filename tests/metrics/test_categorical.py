from itertools import product

import numpy as np
import pytest
import torch
from monai.metrics import CalibrationErrorMetric
from scipy import stats
from sklearn import metrics as sk
from torch.nn import functional as F

from tests.predictions import segmented
from uqmed.metrics.categorical import CategoricalMetrics


def summary(observation, temperature=None):
    metrics = CategoricalMetrics(temperature)
    return metrics.summarise(metrics.measure(observation))


def monai_ece(confidence, right):
    return float(CalibrationErrorMetric(num_bins=15)(confidence.reshape(1, 1, -1), right.reshape(1, 1, -1).float()))


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_of_classes_match_scikit_learn_and_monai(classes):
    logits, label = 2 * torch.randn(1, classes, 12, 11), torch.randint(classes, (1, 1, 12, 11))
    probability, truth, structures = logits.softmax(1)[0].flatten(1).T, label.flatten(), range(1, classes)
    confidence, guess = probability.max(1)
    expected = {
        "dice": sk.f1_score(truth, guess, labels=structures, average="macro"),
        "iou": sk.jaccard_score(truth, guess, labels=structures, average="macro"),
        "accuracy": sk.accuracy_score(truth, guess),
        "nll": sk.log_loss(truth, probability.numpy()),
        "brier": sk.mean_squared_error(F.one_hot(truth), probability),
        "ece": monai_ece(confidence, guess == truth),
    }
    found = summary(segmented(logits, label))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("labels", [1, 3])
def test_metrics_of_labels_match_scikit_learn_and_monai(labels):
    logits, label = 2 * torch.randn(1, labels, 6, 5, 4), torch.randint(2, (1, labels, 6, 5, 4))
    probability, truth = logits.sigmoid().flatten(), label.flatten()
    scores = [sk.f1_score(label[0, c].flatten(), logits[0, c].flatten() > 0) for c in range(labels)]
    expected = {
        "dice": np.mean(scores),
        "predictive_dice": np.mean(scores),
        "accuracy": sk.accuracy_score(truth, probability > 0.5),
        "nll": sk.log_loss(truth, probability.numpy()),
        "brier": sk.brier_score_loss(truth, probability),
        "ece": monai_ece(torch.maximum(probability, 1 - probability), (probability > 0.5) == truth),
    }
    found = summary(segmented(logits, label, exclusive=False))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_plain_and_tempered_figures_are_of_the_networks_own_logits():
    logits, plain, label = torch.randn(1, 3, 6, 6), torch.randn(1, 3, 6, 6), torch.randint(3, (1, 6, 6))
    found = summary(segmented(logits, label, plain_logits=plain), temperature=2.0)
    for name, values in {"nll": logits, "plain_nll": plain, "tempered_nll": plain / 2}.items():
        assert found[name] == pytest.approx(float(F.cross_entropy(values, label)), abs=1e-5)
    assert found["dice"] == found["plain_dice"] != found["predictive_dice"]


def test_figures_near_the_object_leave_far_voxels_out():
    logits, label = torch.full((1, 1, 1, 30), -20.0), torch.zeros(1, 1, 1, 30)
    label[..., 10] = 1
    found = summary(segmented(logits, label))
    assert (found["nll"], found["near_nll"]) == pytest.approx((20 / 30, 20 / 11))


def test_entropy_is_split_into_its_two_parts():
    logits = torch.zeros(1, 1, 3, 3)
    found = summary(segmented(logits, logits + 1, mutual_information=logits + 0.2))
    assert (found["near_epistemic"], found["near_aleatoric"]) == pytest.approx((0.2, np.log(2) - 0.2))


@pytest.mark.parametrize(("channels", "exclusive"), [(1, False), (2, False), (2, True), (3, True)])
@pytest.mark.parametrize(("predicted", "true"), [(False, False), (True, False), (False, True)])
def test_empty_masks_and_predictions_give_no_nan(channels, exclusive, predicted, true):
    logits = torch.zeros(1, channels, 4, 4)
    logits[:, int(exclusive) :] = 500 if predicted else -500
    label = torch.full((1, 1 if exclusive else channels, 4, 4), int(true))
    raters = label.expand(1, 3, 4, 4) if label.shape[1] == 1 else None
    metrics = CategoricalMetrics(2.0)
    sums = metrics.measure(segmented(logits, label, exclusive, raters))
    found = metrics.summarise(sums)
    assert np.isfinite(list(found.values())).all()
    assert np.isfinite(metrics.curves(sums)["reliability"]["y"]).all()
    assert (found["dice"] == 1) == (predicted == true) if predicted or true else "dice" not in found


def test_comparisons_with_raters_follow_their_definitions():
    logits, raters = 2 * torch.randn(1, 1, 5, 5), torch.randint(2, (1, 3, 5, 5))
    probability, truths = logits.sigmoid().flatten(), raters[0].flatten(1)
    samples = [probability > level for level in (1 / 8, 3 / 8, 5 / 8, 7 / 8)]

    def distance(first, second):
        return np.mean([1 - float((a & b).sum() / (a | b).sum()) for a, b in product(first, second)])

    expected = {
        "ged": 2 * distance(samples, truths) - distance(samples, samples) - distance(truths, truths),
        "rater_dice": np.mean([sk.f1_score(truths[a], truths[b]) for a, b in ((0, 1), (0, 2), (1, 2))]),
        "rater_correlation": stats.pearsonr(stats.bernoulli.entropy(probability), truths.float().var(0)).statistic,
    }
    found = summary(segmented(logits, raters[:, :1], raters=raters))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
