"""Segmentation: binary, with several classes, or with several labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from uqmed import categorical
from uqmed.calibration.scales import best_temperature, nll_by_temperature
from uqmed.categorical import suffixes, totals
from uqmed.errors import InputError
from uqmed.inferers.base import Batches, Fitness
from uqmed.inferers.crops import stacked
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.segmentation import SegmentationPrediction, whole_masks
from uqmed.metrics.categorical import CategoricalMetrics
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import annotation_of, dices, mean_of_known, pairs_of
from uqmed.metrics.statistics import Statistics
from uqmed.structures import Annotation, Structures
from uqmed.structures.names import FEW
from uqmed.tasks import mask_bounds, reducing
from uqmed.tasks.base import MARGINS, Bounds, Needs, Task, shared_fitness
from uqmed.tasks.mask_bounds import FACTORS, MaskBounds
from uqmed.tasks.postprocessing import central_object, without_specks
from uqmed.tasks.temperature import by_temperature
from uqmed.tasks.written import written_maps

Case = Observation[SegmentationPrediction]


class Segmentation(Task[SegmentationPrediction]):
    """Each structure gets an inner mask, an outer mask and a range for its volume. Quality is the mean Dice.

    A structure that is in neither mask enters no Dice and no loss. A case that rightly has none is no failure.

    The outer mask adds to the prediction the voxels whose logit reaches −t. The inner mask keeps those of the
    prediction whose logit exceeds t. The range is the predicted volume ± t × the volume that is in doubt.

    Args:
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.
        structures: Their names, in the order of the network's outputs and without the background.
        lesions: The names of those that are counted one by one, and have no usual place or size.
        smallest_slice: A structure with fewer pixels than this in a slice is left out of the prediction there.
        keep_central: Whether only the object at the centre is kept, in a stack that was cut around it.
        failure_level: The Dice below which a structure has failed.
        counts_empty: Whether a case that rightly has no structure enters the metrics with a Dice of 1, as on LIDC.

    Example:
        >>> task = Segmentation(structures=["liver", "tumour"], lesions=["tumour"], failure_level=0.8)
    """

    name = "segmentation"
    predicts = CategoricalPrediction
    default_methods = ("last_layer", "error_cap")
    labels = "mask"
    quality_name = "Dice"
    quality_range = (0.0, 1.0)
    headline = ("dice", "iou", "near_ece", "nll", "failure_expected_quality_auroc")
    detectors: ClassVar = {"mean_entropy": 1, "size": -1, "soft_dice": -1, "agreement": -1}
    grids: ClassVar = {
        **dict.fromkeys(("outer", "inner", "dice", "missed"), MARGINS),
        **dict.fromkeys(("volume", "margin"), FACTORS),
    }
    loss_words: ClassVar = {
        "outer": "of a structure lies outside its outer mask",
        "inner": "of a structure's predicted size is taken up by wrong voxels of its inner mask",
        "volume": "of structures have a true volume outside the stated range",
        "dice": "of structures have a Dice below the stated lower bound",
        "margin": "of structures have over 5% of their true outline beyond the stated margins",
        "missed": "of a patient's lesions are missed",
    }

    def __init__(
        self,
        *,
        activation: str | None = None,
        structures: Structures | list[str] | None = None,
        lesions: list[str] | None = None,
        smallest_slice: int = 0,
        keep_central: bool = False,
        failure_level: float = 0.7,
        counts_empty: bool = False,
    ) -> None:
        options = {"activation": activation, "smallest_slice": smallest_slice, "keep_central": keep_central}
        super().__init__(**options, failure_level=failure_level, counts_empty=counts_empty)
        self.failure_level, self._lesions = failure_level, [lesions] if isinstance(lesions, str) else lesions
        if structures is not None:
            self._name(
                structures
                if isinstance(structures, Structures)
                else Structures.numbered(len(structures), [*map(str, structures)])
            )

    def _name(self, structures: Structures) -> None:
        self.structures = structures.choosing(None, self._lesions)

    def adapted(self, network: nn.Module, example: Tensor) -> nn.Module:
        channels = network(example).shape[1]
        count = channels - categorical.is_exclusive(self.options["activation"], channels)
        if self.structures is None:
            self._name(Structures.numbered(count))
        elif len(self.structures) != count:
            raise InputError(
                f"The network has {count} structures beside any background, and {len(self.structures)} are named."
            )
        return network

    def as_label(self, label: Tensor | Annotation, prediction: Any, size: Sequence[int] | None) -> Annotation:
        if isinstance(label, Tensor):
            batch, channels, *own = prediction.logits.shape
            label = annotation_of(label, torch.Size((batch, channels, *(size or own))), prediction.exclusive)
        judged = self.structures.judged if self.structures else range(len(label.masks))
        return replace(label, masks=[mask if index in judged else None for index, mask in enumerate(label.masks)])

    def reduced(self, prediction: Any, needs: Needs = Needs()) -> SegmentationPrediction:  # noqa: B008
        if isinstance(prediction, SegmentationPrediction):
            return prediction
        return self.reduced_slabs(iter([prediction]), prediction.logits.shape[2:], needs)

    def reduced_slabs(self, slabs: Iterator[Any], size: Sequence[int], needs: Needs) -> SegmentationPrediction:
        return self._cleaned(reducing.reduced(slabs, size, needs))

    def _cleaned(self, prediction: SegmentationPrediction) -> SegmentationPrediction:
        if not self.options["smallest_slice"] and not self.options["keep_central"]:
            return prediction
        masks = without_specks(stacked(prediction.inside), self.options["smallest_slice"])
        masks = central_object(masks) if self.options["keep_central"] else masks
        kept = [mask.in_box(crop.box) for mask, crop in zip(whole_masks(masks), prediction.inside, strict=True)]
        return replace(prediction, inside=kept, is_postprocessed=True)

    def _against(self, output: Tensor, label: Tensor, *, check: bool = True) -> tuple[Tensor, Tensor, bool]:
        exclusive = categorical.is_exclusive(self.options["activation"], output.shape[1])
        output, label = categorical.without_ignored(output, label, exclusive)
        return output, categorical.reference_masks(label, output.shape, exclusive, check=check), exclusive

    def likelihood(self, output: Tensor, label: Tensor) -> Tensor:
        # Looking at the labels' values would make each step wait for a GPU. Validation looks at them.
        return categorical.negative_log_likelihood(*self._against(output, label, check=label.is_cpu)).mean()

    def raw_quality(self, output: Tensor, label: Tensor) -> Tensor:
        output, reference, exclusive = self._against(output, label)
        return categorical.of_case(categorical.dice(categorical.masks(output, exclusive), reference))

    def fitness(self, run: Callable[[Tensor], Tensor], batches: Batches) -> Fitness:
        qualities, sums = [], []
        for image, label in batches:
            output = run(image)
            qualities.append(self.raw_quality(output, label))
            sums.append(nll_by_temperature(*self._against(output, label)))
        return shared_fitness(torch.cat(qualities), np.sum(sums, axis=0))

    def scale_statistics(self, observation: Case) -> Statistics:
        prediction = observation.prediction
        sums = by_temperature(observation, prediction.logits)
        is_plain = prediction.plain_logits is prediction.logits
        return {
            "scale": sums,
            "plain_temperature": sums if is_plain else by_temperature(observation, prediction.plain_logits),
        }

    def scales(self, sums: Statistics) -> dict[str, float]:
        found = {name: best_temperature(values)[0] for name, values in sums.items() if values[-1]}
        return found | ({"reach": reducing.REACH} if found and len(self.structures or ()) > FEW else {})

    def scores(self, prediction: SegmentationPrediction, images: Tensor) -> dict[str, Tensor]:
        size, mass, peak = (prediction.sums[name] for name in ("size", "mass", "peak"))
        voxels, entropy = math.prod(prediction.size), totals(prediction.entropy_in_crops).mean(1)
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
            scores["epistemic_share"] = prediction.epistemic_total.mean(1) / (entropy + 1e-4 * voxels)
        # These crowd towards 1, where the differences that matter are small.
        crowded = [name for name in ("soft_dice", "agreement") if name in scores]
        return scores | {f"{name}_gap": (1.01 - scores[name]).log() for name in crowded}

    def quality(self, observation: Case) -> float:
        """NaN where no structure is annotated."""
        pairs = pairs_of(observation)
        return mean_of_known(dices(pairs), 1.0 if any(pairs) else math.nan)

    def bound_names(self, prediction: SegmentationPrediction) -> dict[str, str]:
        names = suffixes(len(prediction.logits))
        judged = self.structures.judged if self.structures else range(len(names))
        return {kind + names[index]: kind for kind in ("outer", "inner", "volume") for index in judged}

    def losses(self, observation: Case) -> dict[str, np.ndarray]:
        return mask_bounds.losses(observation)

    def bounds(self, prediction: SegmentationPrediction, thresholds: Mapping[str, float]) -> MaskBounds:
        return MaskBounds(prediction, thresholds)

    def achieved(self, observation: Case, bounds: Bounds) -> dict[str, float]:
        assert isinstance(bounds, MaskBounds)
        return mask_bounds.achieved(observation, bounds)

    def metrics(self, scales: Mapping[str, float]) -> CategoricalMetrics:
        return CategoricalMetrics(scales.get("plain_temperature"), counts_empty=self.options["counts_empty"])

    def maps(
        self, prediction: SegmentationPrediction, bounds: Bounds, structures: Structures | None
    ) -> dict[str, Tensor]:
        assert isinstance(bounds, MaskBounds)
        return written_maps(
            prediction, bounds, structures or self.structures or Structures.numbered(len(prediction.logits))
        )
