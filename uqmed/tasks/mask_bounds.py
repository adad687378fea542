"""A segmentation's inner masks, outer masks and ranges of volume, and their losses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from uqmed.categorical import as_bytes, suffixes
from uqmed.inferers.crops import NOTHING, Crop, stacked
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import Pair, pairs_of
from uqmed.structures.masks import whole
from uqmed.tasks.base import MARGINS, Bounds, count_above

FACTORS = np.geomspace(1e-3, 1e6, 1201)

Case = Observation[SegmentationPrediction]


class MaskBounds(Bounds):
    """A structure that calibration gave no such bound has an empty crop. The whole maps are made on demand."""

    inner: Sequence[Crop] | None
    outer: Sequence[Crop] | None
    given: set[str]  # the names of the masks that have a threshold

    def __init__(self, prediction: SegmentationPrediction, thresholds: Mapping[str, float]) -> None:
        names, volumes = suffixes(len(prediction.logits)), {}

        def masks(kind: str, rule: Callable[[Crop, Crop, float], Crop]) -> list[Crop] | None:
            if not any(kind + suffix in thresholds for suffix in names):
                return None
            each = zip(prediction.inside, prediction.log_odds, (thresholds.get(kind + s) for s in names), strict=True)
            return [_nothing(mask) if margin is None else rule(mask, odds, margin) for mask, odds, margin in each]

        sizes, doubts = prediction.sums["size"].double(), volume_in_doubt(prediction).double()
        for suffix, size, doubt in zip(names, sizes.unbind(1), doubts.unbind(1), strict=True):
            volumes["volume" + suffix] = size
            if (factor := thresholds.get("volume" + suffix)) is not None:
                volumes[f"volume{suffix}_lower"] = (size - factor * doubt).clamp_min(0)
                volumes[f"volume{suffix}_upper"] = size + factor * doubt
        given = {name for name in thresholds if name.startswith(("inner", "outer"))}
        vars(self).update(inner=masks("inner", _inner), outer=masks("outer", _outer), volumes=volumes, given=given)

    @cached_property
    def lower(self) -> Tensor | None:  # type: ignore[override]
        return _as_bytes(self.inner) if self.inner else None

    @cached_property
    def upper(self) -> Tensor | None:  # type: ignore[override]
        return _as_bytes(self.outer) if self.outer else None


def losses(observation: Case) -> dict[str, np.ndarray]:
    prediction, found = observation.prediction, {}
    doubts = volume_in_doubt(prediction)[0].tolist()
    for index, suffix, pair in _bounded(observation):
        crop, predicted, true = prediction.log_odds[index], pair.mask.count, pair.truth.count
        if true:
            found["outer" + suffix] = count_above(-crop.at(pair.truth - pair.mask), MARGINS) / true
        found["inner" + suffix] = count_above(crop.at(pair.mask - pair.truth), MARGINS) / max(predicted, 1)
        if pair.is_whole:
            found["volume" + suffix] = abs(true - predicted) > FACTORS * doubts[index]
    return {name: values.astype(float) for name, values in found.items()}


def achieved(observation: Case, bounds: MaskBounds) -> dict[str, float]:
    found, ignored = dict[str, float](), observation.annotation.ignored
    for index, suffix, pair in _bounded(observation):
        if bounds.outer and "outer" + suffix in bounds.given and (true := pair.truth.count):
            outer = bounds.outer[index].mask - ignored
            found |= {
                "loss_outer" + suffix: (true - outer.shared(pair.truth)) / true,
                "outer_ratio" + suffix: outer.count / true,
            }
        if bounds.inner and "inner" + suffix in bounds.given:
            inner = bounds.inner[index].mask - ignored
            found["loss_inner" + suffix] = (inner.count - inner.shared(pair.truth)) / max(pair.mask.count, 1)
        if pair.is_whole and f"volume{suffix}_lower" in bounds.volumes:
            low, high = (float(bounds.volumes[f"volume{suffix}_{end}"]) for end in ("lower", "upper"))
            found["loss_volume" + suffix] = float(not low <= pair.truth.count <= high)
    return found


def bounds_the_absent(prediction: SegmentationPrediction) -> bool:
    """Whether the promises hold for an empty mask too. Among several structures, one that is not found has none."""
    return len(prediction.logits) == 1 and not prediction.by_distance


def volume_in_doubt(prediction: SegmentationPrediction) -> Tensor:
    """The expected number of wrong voxels of each case and structure, and one more."""
    return prediction.sums["wrong"] + 1


def _bounded(observation: Case) -> Iterator[tuple[int, str, Pair]]:
    pairs, takes_empty = pairs_of(observation), bounds_the_absent(observation.prediction)
    for index, (suffix, pair) in enumerate(zip(suffixes(len(pairs)), pairs, strict=True)):
        if pair and (pair.mask.count or (takes_empty and pair.truth.count)):
            yield index, suffix, pair


def _inner(mask: Crop, log_odds: Crop, margin: float) -> Crop:
    return replace(mask, values=mask.values & (log_odds.values > margin))


def _outer(mask: Crop, log_odds: Crop, margin: float) -> Crop:
    return replace(mask, values=mask.values | (log_odds.values >= -margin))


def _as_bytes(masks: Sequence[Crop]) -> Tensor:
    return stacked([mask.map(as_bytes) for mask in masks])


def _nothing(mask: Crop) -> Crop:
    corner = whole([1] * len(mask.size))
    return Crop(torch.zeros_like(mask.values[:, :, *corner]), corner, mask.size, NOTHING)
