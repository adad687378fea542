"""Metrics of masks and class probabilities, over the whole image and near the object."""

from itertools import combinations, product

import numpy as np
import torch
from torch import Tensor

from uqmed import categorical
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.metrics import regions, statistics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve, MetricSet, Statistics, counted

_BINS = 15
_LEVEL_SETS = (0.125, 0.375, 0.625, 0.875)


def reference_masks(observation: Observation[CategoricalPrediction]) -> Tensor:
    prediction = observation.prediction
    return categorical.reference_masks(observation.reference, prediction.logits.shape, prediction.exclusive)


class CategoricalMetrics(MetricSet[CategoricalPrediction]):
    """Dice and IoU are means over cases; all else is pooled over voxels.

    Names with ``plain_`` are of the frozen network's own probabilities, and with ``tempered_`` of those divided by
    ``plain_temperature``. ``mean_dice`` and ``mean_iou`` are of the masks that the method's probabilities give.
    """

    def __init__(self, plain_temperature: float | None = None) -> None:
        self.plain_temperature = plain_temperature

    def measure(self, observation: Observation[CategoricalPrediction]) -> Statistics:
        prediction, reference = observation.prediction, reference_masks(observation)
        logits = {"": prediction.logits, "plain_": prediction.plain_logits.float()}
        if self.plain_temperature is not None:
            logits["tempered_"] = logits["plain_"] / self.plain_temperature

        sums = _overlap(prediction, reference)
        near = regions.near(reference | prediction.masks)
        for (variant, values), (place, region) in product(logits.items(), (("", None), ("near_", near))):
            found = _voxel_statistics(_voxels(values, region), _voxels(reference, region), prediction.exclusive)
            sums |= {variant + place + name: value for name, value in found.items()}
        entropy, epistemic = _voxels(prediction.entropy, near), _voxels(prediction.epistemic, near)
        parts = {"near_entropy": entropy, "near_epistemic": epistemic, "near_aleatoric": entropy - epistemic}
        sums |= {name: counted(values) for name, values in parts.items()}
        if observation.raters is not None:
            sums |= _against_raters(prediction, observation.raters)
        return sums

    def summarise(self, sums: Statistics) -> dict[str, float]:
        metrics = statistics.means(sums)
        for name, table in sums.items():
            if name.endswith("by_confidence") and table[0].sum() > 0:
                metrics[name.replace("by_confidence", "ece")] = float(
                    np.abs(table[1] - table[2]).sum() / table[0].sum()
                )
        if "rater_moments" in sums and (correlation := statistics.correlation(sums["rater_moments"])) is not None:
            metrics["rater_correlation"] = correlation
        return metrics

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        curves = {}
        for variant in ("", "plain_", "tempered_"):
            if (table := sums.get(variant + "near_by_confidence")) is not None:
                count, confidence, correct = table[:, table[0] > 0]
                curves[variant + "reliability"] = {"x": (confidence / count).tolist(), "y": (correct / count).tolist()}
        return curves


def _voxels(maps: Tensor, region: Tensor | None) -> Tensor:
    return maps.flatten(2) if region is None else maps[:, :, region[0, 0]]


def _overlap(prediction: CategoricalPrediction, reference: Tensor) -> Statistics:
    sums = {}
    variants = {"plain_": prediction.plain_logits, "mean_": prediction.logits}
    masks = {"": prediction.masks} | {name: categorical.masks(z, prediction.exclusive) for name, z in variants.items()}
    for variant, mask in masks.items():
        sums[variant + "dice"] = counted(categorical.dice(mask, reference).mean())
        sums[variant + "iou"] = counted(categorical.iou(mask, reference).mean())
    scores = categorical.dice(prediction.masks, reference)[0]
    sums |= {
        "dice" + suffix: counted(score) for suffix, score in zip(categorical.suffixes(len(scores)), scores, strict=True)
    }
    right = prediction.masks == reference
    return sums | {"accuracy": counted(right.all(1) if prediction.exclusive else right)}


def _voxel_statistics(logits: Tensor, reference: Tensor, exclusive: bool) -> Statistics:
    probability = categorical.probabilities(logits, exclusive)
    right = categorical.masks(logits, exclusive) == reference
    if exclusive:
        truth = torch.cat([~reference.any(1, keepdim=True), reference], dim=1)
        confidence, right = probability.amax(1), right.all(1)
    else:
        truth, confidence = reference, torch.maximum(probability, 1 - probability)
    bins = (confidence.flatten() * _BINS).clamp(max=_BINS - 1).long()
    return {
        "nll": counted(
            categorical.negative_log_likelihood(logits, reference, exclusive).clamp(max=categorical.MAX_NLL)
        ),
        "brier": counted((probability - truth.float()).square()),
        "by_confidence": statistics.binned(bins, _BINS, confidence.flatten(), right.flatten()),
    }


def _against_raters(prediction: CategoricalPrediction, raters: Tensor) -> Statistics:
    """The generalised energy distance takes level sets of the probability as samples, which every method has."""
    shape, exclusive = prediction.logits.shape, prediction.exclusive
    truths = torch.cat([categorical.reference_masks(rater, shape, exclusive) for rater in raters.split(1, dim=1)])
    samples = torch.cat([prediction.structure_probability > level for level in _LEVEL_SETS])

    def distance(first: Tensor, second: Tensor) -> float:
        return 1 - float(torch.stack([categorical.iou(mask[None], second).mean() for mask in first]).mean())

    share = truths.float().mean(0, keepdim=True)
    near = regions.near(truths.any(0, keepdim=True) | prediction.masks)
    disagreement, entropy = (_voxels(maps, near).mean(1)[0] for maps in (share * (1 - share), prediction.entropy))
    pairs = [categorical.dice(first, second).mean() for first, second in combinations(truths.split(1), 2)]
    return {
        "ged": counted(2 * distance(samples, truths) - distance(samples, samples) - distance(truths, truths)),
        "rater_dice": counted(torch.stack(pairs).mean()),
        "rater_moments": statistics.co_moments(entropy, disagreement),
    }
