"""Metrics of one answer for each image."""

import torch
from torch import Tensor

from uqmed.errors import InputError
from uqmed.inferers.classes import ClassPrediction
from uqmed.metrics import statistics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve, MetricSet, Statistics, counted
from uqmed.metrics.voxels import of_answer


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


def as_voxels(logits: Tensor, truth: Tensor, exclusive: bool) -> tuple[Tensor, Tensor, bool]:
    """Takes each case for an image of one voxel, whose first exclusive class is the background."""
    return logits[..., None], truth[:, int(exclusive) :, None], exclusive


class ClassMetrics(MetricSet[ClassPrediction]):
    """Means over cases, and over their labels where there are several. ``exact_match`` then wants all labels right.

    ``brier`` is the sum over more than two exclusive classes, and else the squared error of one probability.
    ``ece`` is of the likeliest answer. Names with ``plain_`` are of the frozen network's own probabilities, and with
    ``tempered_`` of those divided by ``plain_temperature``.
    """

    def __init__(self, plain_temperature: float | None = None) -> None:
        self.plain_temperature = plain_temperature

    def measure(self, observation: Observation[ClassPrediction]) -> Statistics:
        prediction, truth = observation.prediction, truth_of(observation)
        logits = {"": prediction.logits, "plain_": prediction.plain_logits}
        if self.plain_temperature is not None:
            logits["tempered_"] = prediction.plain_logits / self.plain_temperature
        sums: Statistics = {}
        for variant, values in logits.items():
            found = of_answer(values, truth, prediction.exclusive)
            if prediction.exclusive and truth.shape[1] > 2:
                found["brier"][1] = 1  # their sum, not their mean
            found["accuracy"] = found["by_confidence"][[2, 0]].sum(1)
            sums |= {variant + name: value for name, value in found.items()}
        sums.pop("tempered_accuracy", None)  # a temperature changes no answer
        right = prediction.chosen == truth
        sums["predictive_accuracy"] = sums["accuracy"]
        sums["accuracy"] = counted(right.all() if prediction.exclusive else right)
        return sums if prediction.exclusive else sums | {"exact_match": counted(right.all())}

    def brief(self, observation: Observation[ClassPrediction]) -> Statistics:
        sums = ClassMetrics().measure(observation)
        return {name: value for name, value in sums.items() if not name.startswith("plain_")}

    def summarise(self, sums: Statistics) -> dict[str, float]:
        cases = sums.get("exact_match", sums["accuracy"])[1]  # one answer has no calibration
        return statistics.means(sums) | (statistics.calibration_errors(sums) if cases > 1 else {})

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        return statistics.reliability_curves(sums, "by_confidence")
