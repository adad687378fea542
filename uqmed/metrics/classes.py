"""Metrics of one answer for each image."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from uqmed.categorical import MAX_NLL
from uqmed.errors import InputError
from uqmed.inferers.classes import ClassPrediction
from uqmed.metrics import statistics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve, MetricSet, Statistics

_BINS = 15


def true_classes(label: Tensor, logits: Tensor, exclusive: bool, *, check: bool = True) -> Tensor:
    """Which classes are true, shaped as ``logits``: from class numbers, or from a 0 or 1 for each class.

    Args:
        check: Whether the values are checked too, which waits for a GPU.
    """
    cases, classes = logits.shape
    if exclusive and label.shape in ((cases,), (cases, 1)):
        truth = label.reshape(-1, 1) == torch.arange(classes, device=label.device)
        if check and not truth.any(1).all():
            raise InputError(
                f"A label holds the value {label[~truth.any(1)][0].item():g}, for which the network has no class. "
                f"Its classes run from 0 to {classes - 1}."
            )
        return truth
    if label.shape != logits.shape:
        numbers = f"class numbers as {(cases,)}, or " if exclusive else ""
        raise InputError(
            f"Labels of shape {tuple(label.shape)} do not fit the network's {classes} classes. "
            f"Pass {numbers}a 0 or 1 for each class as {(cases, classes)}."
        )
    truth = label == 1
    if check and not (known := truth | (label == 0)).all():
        raise InputError(f"A label holds the value {label[~known][0].item():g}. Give a 0 or 1 for each class.")
    if check and exclusive and not (truth.sum(1) == 1).all():
        raise InputError('A label marks several classes or none. If classes can coincide, pass activation="sigmoid".')
    return truth


def truth_of(observation: Observation[ClassPrediction]) -> Tensor:
    return true_classes(observation.reference, observation.prediction.logits, observation.prediction.exclusive)


class ClassMetrics(MetricSet[ClassPrediction]):
    """Means over cases, and over their labels where there are several. ``exact_match`` then wants all labels right.

    ``brier`` is the sum over more than two exclusive classes, and else the squared error of one probability.
    ``ece`` is of the likeliest answer. Names with ``plain_`` are of the frozen network's own probabilities, and with
    ``tempered_`` of those divided by ``plain_temperature``.
    """

    def __init__(self, plain_temperature: float | None = None) -> None:
        self.plain_temperature = plain_temperature

    def measure(self, observation: Observation[ClassPrediction]) -> Statistics:
        prediction = observation.prediction
        logits = {"": _row(prediction.logits), "plain_": _row(prediction.plain_logits)}
        if self.plain_temperature is not None:
            logits["tempered_"] = logits["plain_"] / self.plain_temperature
        return self._measure(observation, logits)

    def brief(self, observation: Observation[ClassPrediction]) -> Statistics:
        return self._measure(observation, {"": _row(observation.prediction.logits)})

    def _measure(self, observation: Observation[ClassPrediction], logits: dict[str, np.ndarray]) -> Statistics:
        # In NumPy, whose operations on a few numbers take a fraction of torch's time.
        prediction, truth = observation.prediction, truth_of(observation)[0].cpu().numpy()
        measure = _of_classes if prediction.exclusive else _of_labels
        sums = {variant + name: value for variant, z in logits.items() for name, value in measure(z, truth).items()}
        sums.pop("tempered_accuracy", None)  # a temperature changes no answer
        sums["predictive_accuracy"] = sums["accuracy"]
        right = prediction.chosen[0].cpu().numpy() == truth
        sums["accuracy"] = _counted(right.all() if prediction.exclusive else right)
        if not prediction.exclusive:
            sums["exact_match"] = _counted(right.all())
        return sums

    def summarise(self, sums: Statistics) -> dict[str, float]:
        cases = sums.get("exact_match", sums["accuracy"])[1]  # one answer has no calibration
        return statistics.means(sums) | (statistics.calibration_errors(sums) if cases > 1 else {})

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        return statistics.reliability_curves(sums, "by_confidence")


def _row(logits: Tensor) -> np.ndarray:
    return logits[0].cpu().double().numpy()


def _of_classes(logits: np.ndarray, truth: np.ndarray) -> Statistics:
    log_probability = logits - np.logaddexp.reduce(logits)
    probability, top = np.exp(log_probability), [logits.argmax()]
    brier = np.square(probability - truth).sum() / (2 if len(truth) == 2 else 1)
    return _sums(-log_probability[truth], brier, probability[top], truth[top])


def _of_labels(logits: np.ndarray, truth: np.ndarray) -> Statistics:
    nll = np.logaddexp(0, np.where(truth, -logits, logits))
    return _sums(nll, np.square(special.expit(logits) - truth), special.expit(np.abs(logits)), (logits > 0) == truth)


def _sums(nll: np.ndarray, brier: np.ndarray, confidence: np.ndarray, right: np.ndarray) -> Statistics:
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return {
        "accuracy": _counted(right),
        "nll": _counted(np.minimum(nll, MAX_NLL)),
        "brier": _counted(brier),
        "by_confidence": np.array([np.bincount(bins, weights, _BINS) for weights in (None, confidence, right)]),
    }


def _counted(values: np.ndarray | np.generic) -> np.ndarray:
    return np.array([values.sum(), values.size], dtype=float)
