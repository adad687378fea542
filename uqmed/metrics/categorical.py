"""Metrics of masks and class probabilities, over the whole image and near the object."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from uqmed.inferers.crops import Crop, stacked
from uqmed.inferers.segmentation import SegmentationPrediction, masks_of
from uqmed.metrics import regions, statistics, voxels
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import dices, mean_of_known, paired, pairs_of
from uqmed.metrics.raters import against_raters
from uqmed.metrics.statistics import Curve, MetricSet, Statistics, counted
from uqmed.structures.masks import Mask, label_map, padded, union

Case = Observation[SegmentationPrediction]


class CategoricalMetrics(MetricSet[SegmentationPrediction]):
    """Dice and IoU are means over cases; all else is pooled over voxels. What nobody annotated enters none.

    Names with ``plain_`` are of the frozen network's own probabilities, and with ``tempered_`` of those divided by
    ``plain_temperature``. ``predictive_dice`` and ``predictive_iou`` are of the method's own probabilities.

    A structure that is in neither mask has no Dice. With ``counts_empty``, a case that has no other scores 1, and
    ``nonempty_dice`` is of the other cases.
    """

    def __init__(self, plain_temperature: float | None = None, *, counts_empty: bool = False) -> None:
        self.plain_temperature = plain_temperature
        self.counts_empty = counts_empty

    def measure(self, observation: Case) -> Statistics:
        prediction, annotation, known = observation.prediction, observation.annotation, known_voxels(observation)
        near = _near(observation) if known is None else _near(observation) & known
        variants, scores = {"": prediction.logits}, dices(pairs_of(observation))
        sums = self._dice_and_iou("", scores) | {"accuracy": _accuracy(observation)}
        if not prediction.by_distance:
            variants["plain_"] = prediction.plain_logits
            if self.plain_temperature is not None:
                variants["tempered_"] = [crop.divided(self.plain_temperature) for crop in prediction.plain_logits]
            for variant, logits in (("plain_", prediction.plain_logits), ("predictive_", prediction.logits)):
                masks = [crop.mask for crop in masks_of(logits, prediction.exclusive)]
                sums |= self._dice_and_iou(variant, dices(paired(masks, annotation)))
        for variant, logits in variants.items():
            sums |= _of_voxels(observation, logits, {variant: known, variant + "near_": near})
        entropy = prediction.uncertainty[0][:, near[0, 0]]
        has_spread = prediction.mutual_information is not None or prediction.logit_variance is not None
        epistemic = prediction.epistemic[0][:, near[0, 0]] if has_spread else 0 * entropy
        parts = {"near_entropy": entropy, "near_epistemic": epistemic, "near_aleatoric": entropy - epistemic}
        sums |= {name: counted(values) for name, values in parts.items()}
        if self.counts_empty:
            sums["nonempty_dice"] = _known(mean_of_known(scores))
        return sums | (against_raters(prediction, annotation) if annotation.raters else {})

    def brief(self, observation: Case) -> Statistics:
        sums = _of_voxels(observation, observation.prediction.logits, {"": known_voxels(observation)})
        return sums | self._dice_and_iou("", dices(pairs_of(observation)))

    def _dice_and_iou(self, variant: str, dice: np.ndarray) -> Statistics:
        scores = {variant + "dice": dice, variant + "iou": dice / (2 - dice)}
        return {name: _known(mean_of_known(each, 1 if self.counts_empty else np.nan)) for name, each in scores.items()}

    def summarise(self, sums: Statistics) -> dict[str, float]:
        metrics = statistics.means(sums) | statistics.calibration_errors(sums)
        if "rater_moments" in sums and (correlation := statistics.correlation(sums["rater_moments"])) is not None:
            metrics["rater_correlation"] = correlation
        return metrics

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        return statistics.reliability_curves(sums, "near_by_confidence")


def true_classes(observation: Case) -> Tensor:
    """The reference as a map of the classes' numbers."""
    masks, prediction = observation.annotation.masks, observation.prediction

    def drawn() -> Tensor:
        labels = np.ascontiguousarray(label_map(masks, range(1, len(masks) + 1), prediction.size))
        return torch.from_numpy(labels)[None, None].to(prediction.logits[0].values.device)

    return observation.once("classes", drawn)


def known_voxels(observation: Case) -> Tensor | None:
    """None for all. Under a softmax, a voxel is not known if it is predicted as a structure that is unannotated."""
    prediction, annotation = observation.prediction, observation.annotation
    unannotated = [mask for mask, truth in zip(prediction.masks, annotation.masks, strict=True) if truth is None]
    unknown = [*filter(None, [annotation.ignored]), *(unannotated if prediction.is_softmax else ())]
    return ~_as_map(union(unknown), prediction) if unknown else None


def _of_voxels(observation: Case, logits: Sequence[Crop], areas: voxels.Regions) -> Statistics:
    if observation.prediction.is_softmax:
        return voxels.of_classes(logits, true_classes(observation), areas)
    return voxels.of_labels(logits, observation.annotation.masks, areas)


def _near(observation: Case) -> Tensor:
    prediction = observation.prediction
    masks = [mask for pair in pairs_of(observation) if pair for mask in (pair.mask, pair.truth)]
    near = _as_map(anything := union([Mask.empty(len(prediction.size)), *masks]), prediction)
    if anything.count:
        box = (slice(None), slice(None), *padded(anything.box, regions.NEAR, prediction.size))
        near[box] = regions.near(near[box])
    return near


def _accuracy(observation: Case) -> np.ndarray:
    prediction, ignored = observation.prediction, observation.annotation.ignored
    errors = [(pair.mask - pair.truth) | (pair.truth - pair.mask) for pair in pairs_of(observation) if pair]
    errors = [union(errors)] if prediction.exclusive and errors else errors
    count = (np.prod(prediction.size) - (ignored.count if ignored else 0)) * len(errors)
    return np.array([count - sum(mask.count for mask in errors), count], float)


def _as_map(mask: Mask, prediction: SegmentationPrediction) -> Tensor:
    return stacked([Crop.of(mask, prediction.size)]).to(prediction.logits[0].values.device, copy=True)


def _known(score: float) -> np.ndarray:
    return np.zeros(2) if np.isnan(score) else np.array([score, 1.0])
