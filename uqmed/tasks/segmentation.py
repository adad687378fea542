"""Segmentation: binary, with several classes, or with several labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from uqmed import categorical
from uqmed.calibration.scales import HIGHEST_TEMPERATURE, best_temperature, nll_by_temperature
from uqmed.categorical import suffixes, totals
from uqmed.inferers.base import Batches, Fitness
from uqmed.inferers.crops import Crop, bounding_box, crop_labels, crop_logits, is_small, stacked
from uqmed.inferers.predictions import Categorical, CategoricalPrediction
from uqmed.inferers.segmentation import SegmentationPrediction, labels_of
from uqmed.metrics.categorical import CategoricalMetrics, reference_masks
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics
from uqmed.regrid import Box, Regrid
from uqmed.tasks.base import MARGINS, Bounds, Task, count_above
from uqmed.tasks.postprocessing import central_object, without_specks

Case = Observation[SegmentationPrediction]

# How far below the likeliest class a crop follows a logit: to a probability of 10⁻⁷, and well past any threshold.
_DEPTH, _PAST_A_THRESHOLD = 16.0, 8.0


class Segmentation(Task[SegmentationPrediction]):
    """Each structure gets an inner mask, an outer mask and a range for its volume. Quality is the mean Dice.

    A structure that is in neither mask enters no Dice and no loss. A case that rightly has none is no failure.

    The outer mask adds to the prediction the voxels whose logit reaches −t. The inner mask keeps those of the
    prediction whose logit exceeds t. The range is the predicted volume ± t × the volume that is in doubt.

    Args:
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.
        smallest_slice: A structure with fewer pixels than this in a slice is left out of the prediction there.
        keep_central: Whether only the object at the centre is kept, in a stack that was cut around it.
        failure_level: The Dice below which a case has failed.
        counts_empty: Whether a case that rightly has no structure enters the metrics with a Dice of 1, as on LIDC.

    Example:
        >>> task = Segmentation(activation="sigmoid", failure_level=0.8)
    """

    name = "segmentation"
    predicts = CategoricalPrediction
    default_methods = ("vvl", "error_cap")
    labels = "mask"
    quality_name = "Dice"
    quality_range = (0.0, 1.0)
    headline = ("dice", "iou", "near_ece", "nll", "failure_expected_quality_auroc")
    detectors: ClassVar = {"mean_entropy": 1, "size": -1, "soft_dice": -1, "agreement": -1}
    grids: ClassVar = {"outer": MARGINS, "inner": MARGINS, "volume": np.geomspace(1e-3, 1e6, 1201)}
    loss_words: ClassVar = {
        "outer": "of the object lies outside the outer mask",
        "inner": "of the predicted size is taken up by voxels of the inner mask that are not the object",
        "volume": "of cases have a true volume outside the stated range",
    }

    def __init__(
        self,
        *,
        activation: str | None = None,
        smallest_slice: int = 0,
        keep_central: bool = False,
        failure_level: float = 0.7,
        counts_empty: bool = False,
    ) -> None:
        options = {"activation": activation, "smallest_slice": smallest_slice, "keep_central": keep_central}
        super().__init__(**options, failure_level=failure_level, counts_empty=counts_empty)
        self.failure_level = failure_level

    def reduced(
        self,
        prediction: CategoricalPrediction,
        thresholds: Mapping[str, float],
        scales: Mapping[str, float],
        label: Tensor | None = None,
        regrid: Regrid | None = None,
    ) -> SegmentationPrediction:
        """With a label each crop holds the true structure too, so the losses at all thresholds are exact."""
        margins = [value for name, value in thresholds.items() if name.startswith(("inner", "outer"))]
        depth = max(_DEPTH, max(margins, default=0) + _PAST_A_THRESHOLD)
        if label is not None:  # metrics divide by temperatures, of which calibration has yet to try all
            depth *= max(1, scales.get("plain_temperature", HIGHEST_TEMPERATURE), 1 / scales.get("scale", 1))
        exclusive, margin = prediction.exclusive, regrid.support if regrid else 0
        needed = _reference_boxes(prediction, label, regrid)
        logits = plain = crop_logits(prediction.logits, exclusive, depth, margin, needed)
        if not prediction.plain_logits.is_floating_point():
            plain = crop_labels(prediction.plain_logits, margin, needed)
        elif prediction.plain_logits is not prediction.logits:
            plain = crop_logits(prediction.plain_logits, exclusive, depth, margin, needed)
        labels = labels_of(logits if prediction.use_mean else plain, exclusive)
        shared = {field.name: prediction[field.name] for field in fields(Categorical)}
        return self._cleaned(SegmentationPrediction(labels=labels, logits=logits, plain_logits=plain, **shared))

    def _cleaned(self, prediction: SegmentationPrediction) -> SegmentationPrediction:
        if not self.options["smallest_slice"] and not self.options["keep_central"]:
            return prediction
        masks = without_specks(prediction.masks, self.options["smallest_slice"])
        masks = central_object(masks) if self.options["keep_central"] else masks
        labels = categorical.to_label_map(masks) if prediction.exclusive else masks.byte()
        return replace(prediction, labels=labels, is_postprocessed=True)

    def _against(self, output: Tensor, label: Tensor, *, check: bool = True) -> tuple[Tensor, bool]:
        exclusive = categorical.is_exclusive(self.options["activation"], output.shape[1])
        return categorical.reference_masks(label, output.shape, exclusive, check=check), exclusive

    def likelihood(self, output: Tensor, label: Tensor) -> Tensor:
        # Looking at the labels' values would make each step wait for a GPU. Validation looks at them.
        return categorical.negative_log_likelihood(output, *self._against(output, label, check=label.is_cpu)).mean()

    def raw_quality(self, output: Tensor, label: Tensor) -> Tensor:
        reference, exclusive = self._against(output, label)
        return categorical.of_case(categorical.dice(categorical.masks(output, exclusive), reference))

    def fitness(self, run: Callable[[Tensor], Tensor], batches: Batches) -> Fitness:
        qualities, sums = [], []
        for image, label in batches:
            output = run(image)
            qualities.append(self.raw_quality(output, label))
            sums.append(nll_by_temperature([output], *self._against(output, label)))
        return Fitness(float(torch.cat(qualities).mean()), best_temperature(np.sum(sums, axis=0))[1])

    def scale_statistics(self, observation: Case) -> Statistics:
        prediction, reference = observation.prediction, reference_masks(observation)

        def by_temperature(crops: Sequence[Crop]) -> np.ndarray:
            background = [torch.zeros_like(prediction.labels)] if prediction.is_softmax else []
            channels = chain(background, (stacked([crop]) for crop in crops))
            return nll_by_temperature(channels, reference, prediction.is_softmax)

        return {
            "scale": by_temperature(prediction.logits),
            "plain_temperature": by_temperature(prediction.plain_logits),
        }

    def scales(self, sums: Statistics) -> dict[str, float]:
        return {name: best_temperature(values)[0] for name, values in sums.items()}

    def scores(self, prediction: SegmentationPrediction, images: Tensor) -> dict[str, Tensor]:
        size, mass, peak = (prediction.sums[name] for name in ("size", "mass", "peak"))
        voxels, entropy = prediction.labels.shape[2:].numel(), totals(prediction.uncertainty).mean(1)
        # An empty mask is right where the structure is absent, which takes at least its likeliest voxel to be.
        soft_dice = torch.where(size > 0, 2 * prediction.sums["mass_in_mask"] / (size + mass), 1 - peak)
        # A structure that is surely absent would count as perfect, and many would hide the few that are there.
        weights = torch.where(size > 0, 1.0, peak + 1e-6)
        scores = {
            "mean_entropy": entropy / voxels,
            "size": (size / voxels + 1e-4).log().mean(1),
            "soft_dice": (soft_dice * weights).sum(1) / weights.sum(1),
            "empty": (size == 0).float().mean(1),
            "peak": peak.mean(1),
            "mass": (mass / voxels + 1e-4).log().mean(1),
            "entropy_per_mass": ((entropy / voxels + 1e-4) / (mass.mean(1) / voxels + 1e-4)).log(),
        }
        if prediction.agreement is not None:
            scores["agreement"] = prediction.agreement
            scores["epistemic_share"] = totals(prediction.epistemic).mean(1) / (entropy + 1e-4 * voxels)
        # These crowd towards 1, where the differences that matter are small.
        crowded = [name for name in ("soft_dice", "agreement") if name in scores]
        return scores | {f"{name}_gap": (1.01 - scores[name]).log() for name in crowded}

    def quality(self, observation: Case) -> float:
        return float(categorical.of_case(categorical.dice(observation.prediction.masks, reference_masks(observation))))

    def bound_names(self, prediction: SegmentationPrediction) -> dict[str, str]:
        return {kind + suffix: kind for kind in self.grids for suffix in suffixes(len(prediction.logits))}

    def losses(self, observation: Case) -> dict[str, np.ndarray]:
        prediction, reference, losses = observation.prediction, reference_masks(observation)[0], {}
        doubts = _volume_in_doubt(prediction)[0].tolist()
        for index, suffix in enumerate(suffixes(len(reference))):
            crop, mask, truth = prediction.log_odds[index], prediction.masks[0, index], reference[index]
            predicted, true = int(mask.count_nonzero()), int(truth.count_nonzero())
            if not predicted + true:
                continue
            if true:
                losses["outer" + suffix] = count_above(-crop.at(truth & ~mask), MARGINS) / true
            losses["inner" + suffix] = count_above(crop.at(mask & ~truth), MARGINS) / max(predicted, 1)
            losses["volume" + suffix] = (abs(true - predicted) > self.grids["volume"] * doubts[index]).astype(float)
        return losses

    def bounds(self, prediction: SegmentationPrediction, thresholds: Mapping[str, float]) -> Bounds:
        masks, names = prediction.masks, suffixes(len(prediction.logits))

        def passing(kind: str, test: Callable[[Tensor, float], Tensor]) -> Tensor | None:
            """A structure without a threshold of its own gets the bound that is always true."""
            if not any(kind + suffix in thresholds for suffix in names):
                return None
            margins = [thresholds.get(kind + suffix, torch.inf) for suffix in names]
            return stacked([crop.map(test, margin) for crop, margin in zip(prediction.log_odds, margins, strict=True)])

        inner, outer = passing("inner", torch.gt), passing("outer", lambda log_odds, margin: log_odds >= -margin)
        sizes, doubts, volumes = prediction.sums["size"].double(), _volume_in_doubt(prediction).double(), {}
        for suffix, size, doubt in zip(names, sizes.unbind(1), doubts.unbind(1), strict=True):
            volumes["volume" + suffix] = size
            if (factor := thresholds.get("volume" + suffix)) is not None:
                volumes[f"volume{suffix}_lower"] = (size - factor * doubt).clamp_min(0)
                volumes[f"volume{suffix}_upper"] = size + factor * doubt
        lower = None if inner is None else (masks & inner).byte()
        upper = None if outer is None else (masks | outer).byte()
        return Bounds(lower, upper, volumes)

    def achieved(self, observation: Case, bounds: Bounds) -> dict[str, float]:
        reference, found = reference_masks(observation)[0], {}
        for index, suffix in enumerate(suffixes(len(reference))):
            truth, true = reference[index], int(reference[index].count_nonzero())
            if not true + float(bounds.volumes["volume" + suffix]):
                continue
            if bounds.upper is not None and true:
                outer = bounds.upper[0, index].bool()
                found["loss_outer" + suffix] = int((truth & ~outer).count_nonzero()) / true
                found["outer_ratio" + suffix] = int(outer.count_nonzero()) / true
            if bounds.lower is not None:
                predicted = max(float(bounds.volumes["volume" + suffix]), 1)
                found["loss_inner" + suffix] = int((bounds.lower[0, index].bool() & ~truth).count_nonzero()) / predicted
            if f"volume{suffix}_lower" in bounds.volumes:
                low, high = (float(bounds.volumes[f"volume{suffix}_{end}"]) for end in ("lower", "upper"))
                found["loss_volume" + suffix] = float(not low <= true <= high)
        return found

    def metrics(self, scales: Mapping[str, float]) -> CategoricalMetrics:
        return CategoricalMetrics(scales.get("plain_temperature"), counts_empty=self.options["counts_empty"])


def _reference_boxes(
    prediction: CategoricalPrediction, label: Tensor | None, regrid: Regrid | None
) -> list[Box | None]:
    """Around each true structure, on the network's grid."""
    batch, channels, *size = prediction.logits.shape
    if label is None or (is_small(prediction.logits) and prediction.plain_logits.is_floating_point()):
        return [None] * (channels - prediction.exclusive)
    shape = torch.Size((batch, channels, *(regrid.target.shape if regrid else size)))
    boxes = map(bounding_box, categorical.reference_masks(label, shape, prediction.exclusive).split(1, dim=1))
    return [regrid.inverse().covering(box) if box and regrid else box for box in boxes]


def _volume_in_doubt(prediction: SegmentationPrediction) -> Tensor:
    """The expected number of wrong voxels of each case and structure, and one more."""
    return prediction.sums["wrong"] + 1
