"""Segmentation: binary, with several classes, or with several labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from uqmed import categorical
from uqmed.calibration.scales import best_temperature, nll_by_temperature
from uqmed.categorical import as_float, suffixes, totals
from uqmed.inferers.base import Batches, Fitness
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.metrics.categorical import CategoricalMetrics, reference_masks
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics
from uqmed.tasks.base import MARGINS, Bounds, Task, count_above
from uqmed.tasks.postprocessing import central_object, without_specks

Case = Observation[CategoricalPrediction]


class Segmentation(Task[CategoricalPrediction]):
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

    def postprocessed(self, prediction: CategoricalPrediction) -> CategoricalPrediction:
        if not self.options["smallest_slice"] and not self.options["keep_central"]:
            return prediction
        masks = without_specks(prediction.masks, self.options["smallest_slice"])
        return replace(prediction, deployed_masks=central_object(masks) if self.options["keep_central"] else masks)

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
            sums.append(nll_by_temperature(output, *self._against(output, label)))
        return Fitness(float(torch.cat(qualities).mean()), best_temperature(np.sum(sums, axis=0))[1])

    def scale_statistics(self, observation: Case) -> Statistics:
        prediction, reference = observation.prediction, reference_masks(observation)
        logits = {"scale": prediction.logits, "plain_temperature": prediction.plain_logits}
        return {name: nll_by_temperature(values, reference, prediction.exclusive) for name, values in logits.items()}

    def scales(self, sums: Statistics) -> dict[str, float]:
        return {name: best_temperature(values)[0] for name, values in sums.items()}

    def scores(self, prediction: CategoricalPrediction, images: Tensor) -> dict[str, Tensor]:
        parts = [_sums(part) for _, part in prediction.blocks()]
        sums = {name: torch.stack([part[name] for part in parts]) for name in parts[0]}
        voxels, size, mass = prediction.logits[0, 0].numel(), sums["size"].sum(0), sums["mass"].sum(0)
        entropy = sums["entropy"].sum(0).mean(1)
        # An empty mask is right where the structure is absent, which takes at least its likeliest voxel to be.
        peak = sums["peak"].amax(0)
        soft_dice = torch.where(size > 0, 2 * sums["mass_in_mask"].sum(0) / (size + mass), 1 - peak)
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
            scores["epistemic_share"] = sums["epistemic"].sum(0).mean(1) / (entropy + 1e-4 * voxels)
        # These crowd towards 1, where the differences that matter are small.
        crowded = [name for name in ("soft_dice", "agreement") if name in scores]
        return scores | {f"{name}_gap": (1.01 - scores[name]).log() for name in crowded}

    def quality(self, observation: Case) -> float:
        return float(categorical.of_case(categorical.dice(observation.prediction.masks, reference_masks(observation))))

    def bound_names(self, prediction: CategoricalPrediction) -> dict[str, str]:
        return {kind + suffix: kind for kind in self.grids for suffix in suffixes(prediction.masks.shape[1])}

    def losses(self, observation: Case) -> dict[str, np.ndarray]:
        prediction, reference, losses = observation.prediction, reference_masks(observation)[0], {}
        doubts = _volume_in_doubt(prediction)[0].tolist()
        for index, suffix in enumerate(suffixes(len(reference))):
            logit, mask, truth = prediction.structure_logits[0, index], prediction.masks[0, index], reference[index]
            predicted, true = int(mask.count_nonzero()), int(truth.count_nonzero())
            if not predicted + true:
                continue
            if true:
                losses["outer" + suffix] = count_above(-logit[truth & ~mask], MARGINS) / true
            losses["inner" + suffix] = count_above(logit[mask & ~truth], MARGINS) / max(predicted, 1)
            losses["volume" + suffix] = (abs(true - predicted) > self.grids["volume"] * doubts[index]).astype(float)
        return losses

    def bounds(self, prediction: CategoricalPrediction, thresholds: Mapping[str, float]) -> Bounds:
        masks, logits, names = prediction.masks, prediction.logits, suffixes(prediction.masks.shape[1])

        def margins(kind: str) -> Tensor | None:
            """A structure without a threshold of its own gets the bound that is always true."""
            if not any(kind + suffix in thresholds for suffix in names):
                return None
            values = [thresholds.get(kind + suffix, torch.inf) for suffix in names]
            return logits.new_tensor(values).view(-1, *[1] * (logits.ndim - 2))

        inner, outer = margins("inner"), margins("outer")
        sizes, doubts, volumes = totals(masks).double(), _volume_in_doubt(prediction).double(), {}
        for suffix, size, doubt in zip(names, sizes.unbind(1), doubts.unbind(1), strict=True):
            volumes["volume" + suffix] = size
            if (factor := thresholds.get("volume" + suffix)) is not None:
                volumes[f"volume{suffix}_lower"] = (size - factor * doubt).clamp_min(0)
                volumes[f"volume{suffix}_upper"] = size + factor * doubt
        lower = upper = None
        if inner is not None:
            lower = prediction.blockwise(lambda part: (part.masks & (part.structure_logits > inner)).to(torch.uint8))
        if outer is not None:
            upper = prediction.blockwise(lambda part: (part.masks | (part.structure_logits >= -outer)).to(torch.uint8))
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


def _sums(prediction: CategoricalPrediction) -> dict[str, Tensor]:
    """What the scores need of one block, for each case and structure."""
    masks, probability = prediction.masks, prediction.structure_probability
    sums = {
        "size": totals(masks),
        "mass": totals(probability),
        "mass_in_mask": totals(probability * as_float(masks)),
        "entropy": totals(prediction.entropy),
        "peak": probability.flatten(2).amax(2),
    }
    return sums if prediction.agreement is None else sums | {"epistemic": totals(prediction.epistemic)}


def _volume_in_doubt(prediction: CategoricalPrediction) -> Tensor:
    """The expected number of wrong voxels of each case and structure, and one more."""
    parts = [totals((part.structure_probability - as_float(part.masks)).abs()) for _, part in prediction.blocks()]
    return torch.stack(parts).sum(0) + 1
