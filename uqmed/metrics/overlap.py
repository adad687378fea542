"""Each predicted mask beside its reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from uqmed import categorical
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.observation import Observation
from uqmed.structures.masks import Annotation, Mask, hull, padded


@dataclass(frozen=True, eq=False)
class Pair:
    """Both masks are without the voxels that nobody annotated."""

    mask: Mask
    truth: Mask
    is_whole: bool  # no such voxel lies near, so the true volume is known

    @cached_property
    def dice(self) -> float:
        return self.mask.dice(self.truth)


def paired(masks: Sequence[Mask], annotation: Annotation) -> list[Pair | None]:
    """``None`` for a structure that is unannotated."""
    ignored, pairs = annotation.ignored, list[Pair | None]()
    for mask, truth in zip(masks, annotation.masks, strict=True):
        near = truth and ignored and ignored.within(padded(hull(mask.box, truth.box), 1, annotation.shape)).any()
        pairs.append(Pair(mask - ignored, truth - ignored, not near) if truth else None)
    return pairs


def pairs_of(observation: Observation[SegmentationPrediction]) -> list[Pair | None]:
    return observation.once("pairs", lambda: paired(observation.prediction.masks, observation.annotation))


def dices(pairs: Iterable[Pair | None]) -> np.ndarray:
    return np.array([pair.dice if pair else np.nan for pair in pairs])


def mean_of_known(scores: np.ndarray, default: float = np.nan) -> float:
    return float(scores[known].mean()) if (known := ~np.isnan(scores)).any() else default


def annotation_of(label: Tensor, logits_shape: torch.Size, exclusive: bool) -> Annotation:
    """From one case's label map, or mask for each channel. A channel that is all ``IGNORED`` is unannotated."""
    label = label[:, None] if label.ndim == len(logits_shape) - 1 else label
    is_ignored = (label.float() == categorical.IGNORED).cpu()
    masks = categorical.reference_masks(label.cpu().masked_fill(is_ignored, 0), logits_shape, exclusive)[0].numpy()
    is_unknown = np.broadcast_to(is_ignored[0].flatten(1).all(1).numpy()[-len(masks) :], len(masks))
    ignored = Mask.of(is_ignored[0].all(0).numpy())
    known = [None if unknown else Mask.of(mask) for mask, unknown in zip(masks, is_unknown, strict=True)]
    return Annotation(known, tuple(logits_shape[2:]), ignored if ignored.count else None)
