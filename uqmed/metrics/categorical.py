"""Metrics of masks and class probabilities, over the whole image and near the object."""

from itertools import combinations, product

import numpy as np
import torch
from torch import Tensor

from uqmed import categorical
from uqmed.inferers.blocks import Span, spans
from uqmed.inferers.segmentation import SegmentationPrediction, labels_of
from uqmed.metrics import regions, statistics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve, MetricSet, Statistics, counted, total

_BINS = 15
_LEVEL_SETS = (0.125, 0.375, 0.625, 0.875)


def reference_masks(observation: Observation[SegmentationPrediction]) -> Tensor:
    label, prediction = observation.reference, observation.prediction
    shape, exclusive = prediction.logits_shape, prediction.exclusive
    return observation.once("reference", lambda: categorical.reference_masks(label, shape, exclusive))


class CategoricalMetrics(MetricSet[SegmentationPrediction]):
    """Dice and IoU are means over cases; all else is pooled over voxels.

    Names with ``plain_`` are of the frozen network's own probabilities, and with ``tempered_`` of those divided by
    ``plain_temperature``. ``predictive_dice`` and ``predictive_iou`` are of the method's own probabilities.

    A structure that is in neither mask has no Dice. With ``counts_empty``, a case that has no other scores 1, and
    ``nonempty_dice`` is of the other cases.
    """

    def __init__(self, plain_temperature: float | None = None, *, counts_empty: bool = False) -> None:
        self.plain_temperature = plain_temperature
        self.counts_empty = counts_empty

    def measure(self, observation: Observation[SegmentationPrediction]) -> Statistics:
        prediction, reference = observation.prediction, reference_masks(observation)
        near = regions.near(reference | prediction.masks)
        sums = total(self._of_block(prediction, span, reference[span], near[span]) for span in spans(near))
        entropy, epistemic = (_voxels(maps, _places(near)) for maps in (prediction.uncertainty, prediction.epistemic))
        parts = {"near_entropy": entropy, "near_epistemic": epistemic, "near_aleatoric": entropy - epistemic}
        sums |= {name: counted(values) for name, values in parts.items()}
        sums |= self._overlap(prediction, reference)
        if observation.raters is not None:
            sums |= _against_raters(prediction, observation.raters)
        return sums

    def brief(self, observation: Observation[SegmentationPrediction]) -> Statistics:
        prediction, reference = observation.prediction, reference_masks(observation)
        parts = ((prediction.dense(prediction.logits, span), reference[span]) for span in spans(reference))
        sums = total(voxel_statistics(logits, truth, prediction.is_softmax) for logits, truth in parts)
        return sums | self._dice_and_iou("", categorical.dice(prediction.masks, reference))

    def _dice_and_iou(self, variant: str, dice: Tensor) -> Statistics:
        scores = {variant + "dice": dice, variant + "iou": dice / (2 - dice)}
        return {
            name: _known(categorical.of_case(each) if self.counts_empty else each.nanmean(1))
            for name, each in scores.items()
        }

    def _overlap(self, prediction: SegmentationPrediction, reference: Tensor) -> Statistics:
        scores = categorical.dice(prediction.masks, reference)
        sums = self._dice_and_iou("", scores)
        for variant, logits in (("plain_", prediction.plain_logits), ("predictive_", prediction.logits)):
            masks = prediction.masks_of(labels_of(logits, prediction.exclusive))
            sums |= self._dice_and_iou(variant, categorical.dice(masks, reference))
        if self.counts_empty:
            sums["nonempty_dice"] = _known(scores.nanmean(1))
        if scores.shape[1] > 1:
            names = categorical.suffixes(scores.shape[1])
            sums |= {"dice" + suffix: _known(score) for suffix, score in zip(names, scores.unbind(1), strict=True)}
        right = prediction.masks == reference
        right = right.all(1) if prediction.exclusive else right
        return sums | {"accuracy": np.array([float(right.count_nonzero()), right.numel()])}

    def _of_block(self, prediction: SegmentationPrediction, span: Span, reference: Tensor, near: Tensor) -> Statistics:
        crops = {"": prediction.logits, "plain_": prediction.plain_logits}
        logits = {variant: prediction.dense(each, span).float() for variant, each in crops.items()}
        if self.plain_temperature is not None:
            logits["tempered_"] = logits["plain_"] / self.plain_temperature
        sums: Statistics = {}
        places = _places(near)
        areas = ("", None, reference), ("near_", places, _voxels(reference, places))
        for (variant, values), (place, region, truth) in product(logits.items(), areas):
            found = voxel_statistics(_voxels(values, region), truth, prediction.is_softmax)
            sums |= {variant + place + name: value for name, value in found.items()}
        return sums

    def summarise(self, sums: Statistics) -> dict[str, float]:
        metrics = statistics.means(sums) | statistics.calibration_errors(sums)
        if "rater_moments" in sums and (correlation := statistics.correlation(sums["rater_moments"])) is not None:
            metrics["rater_correlation"] = correlation
        return metrics

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        return statistics.reliability_curves(sums, "near_by_confidence")


def _known(scores: Tensor) -> np.ndarray:
    return counted(scores[~scores.isnan()])


def _places(region: Tensor) -> Tensor:
    return region.flatten().nonzero()[:, 0]


def _voxels(maps: Tensor, places: Tensor | None) -> Tensor:
    if places is None:
        return maps
    channels = [channel.index_select(0, places) for channel in maps[0].flatten(1)]
    return (torch.stack(channels) if len(channels) > 1 else channels[0][None])[None]


def voxel_statistics(logits: Tensor, reference: Tensor, exclusive: bool) -> Statistics:
    nll, squared_error, confidence, wrong = (_of_classes if exclusive else _of_labels)(logits.float(), reference)
    # A block's float32 sum is pairwise, and good to seven digits. Blocks add up in float64.
    means = {"nll": nll.clamp_max_(categorical.MAX_NLL), "brier": squared_error}
    sums = {name: np.array([float(values.sum()), values.numel()]) for name, values in means.items()}
    return sums | {"by_confidence": by_confidence(confidence, wrong)}


def by_confidence(confidence: Tensor, wrong: Tensor) -> np.ndarray:
    """For each bin the count, the summed confidence and the number that are right, given 1 where a voxel is wrong."""
    # Wrong voxels get bins of their own, which spares a third pass over all voxels.
    bins = (confidence * _BINS).clamp_max_(_BINS - 1).add_(wrong, alpha=_BINS).to(torch.uint8)
    right, mistaken = np.hsplit(statistics.binned(bins.flatten(), 2 * _BINS, confidence.flatten()), 2)
    return np.vstack([right + mistaken, right[0]])


def _of_classes(logits: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each voxel's NLL, squared errors and confidence, and 1 where it is wrong."""
    truth = categorical.as_float(torch.cat([~reference.any(1, keepdim=True), reference], dim=1))
    log_probability = logits.log_softmax(1)
    probability = log_probability.exp()
    wrong = categorical.as_float((categorical.masks(logits, exclusive=True) != reference).any(1))
    nll = -log_probability.gather(1, categorical.to_label_map(reference).long())
    return nll, (probability - truth).square_(), probability.amax(1), wrong


def _of_labels(logits: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As ``_of_classes``, from one exponential. It is bounded, since arithmetic near underflow is slow."""
    size = logits.abs()
    wrong = logits.sign().clamp_min_(0).sub_(categorical.as_float(reference)).abs_()
    odds = size.clamp_max(40).neg_().exp_()
    confidence = (1 + odds).reciprocal_()
    nll = odds.log1p().addcmul_(wrong, size)
    return nll.mean(1) if nll.shape[1] > 1 else nll, odds.mul_(confidence).sub_(wrong).square_(), confidence, wrong


def _against_raters(prediction: SegmentationPrediction, raters: Tensor) -> Statistics:
    """The generalised energy distance takes level sets of the probability as samples, which every method has."""
    shape, exclusive = prediction.logits_shape, prediction.exclusive
    truths = torch.cat([categorical.reference_masks(rater, shape, exclusive) for rater in raters.split(1, dim=1)])
    probability = prediction.structure_probability
    samples = torch.cat([probability > level for level in _LEVEL_SETS])

    def distance(first: Tensor, second: Tensor) -> float:
        scores = (categorical.dice(mask[None], second) for mask in first)
        return 1 - float(torch.stack([categorical.of_case(dice / (2 - dice)).mean() for dice in scores]).mean())

    share = truths.float().mean(0, keepdim=True)
    near = _places(regions.near(truths.any(0, keepdim=True) | prediction.masks))
    disagreement, entropy = (_voxels(maps, near).mean(1)[0] for maps in (share * (1 - share), prediction.uncertainty))
    pairs = [categorical.of_case(categorical.dice(first, second)) for first, second in combinations(truths.split(1), 2)]
    return {
        "ged": counted(2 * distance(samples, truths) - distance(samples, samples) - distance(truths, truths)),
        "rater_dice": counted(torch.stack(pairs).mean()),
        "rater_moments": statistics.co_moments(entropy, disagreement),
    }
