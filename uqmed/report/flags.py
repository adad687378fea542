"""A slice of all masks as one small image, from which the browser draws outlines and errors."""

from collections.abc import Mapping, Sequence

import numpy as np

from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import exact
from uqmed.report.views import Box, View
from uqmed.structures.masks import Mask
from uqmed.tasks.base import Bounds
from uqmed.tasks.mask_bounds import MaskBounds

Masks = Mapping[str, Sequence[Mask | None]]  # of each kind, one for each structure; the prediction's come first

BOUNDS = ("inner", "outer")


def masks_to_show(observation: Observation[SegmentationPrediction], bounds: Bounds) -> Masks:
    """``unknown`` is what was predicted where nobody annotated, which must not pass for an error."""
    predicted = observation.prediction.masks
    masks: dict[str, Sequence[Mask | None]] = {"prediction": predicted}
    if observation.label is not None:
        truth = observation.annotation
        masks["reference"] = truth.masks
        unknown = [
            mask if true is None else truth.ignored and mask - (mask - truth.ignored)
            for mask, true in zip(predicted, truth.masks, strict=True)
        ]
        if any(mask and mask.count for mask in unknown):
            masks["unknown"] = unknown
    if isinstance(bounds, MaskBounds):
        masks |= {name: [crop.mask for crop in crops] for name in BOUNDS if (crops := getattr(bounds, name))}
    return masks


def flags(
    view: View, masks: Masks, at: int, box: Box, side: int | None = None, own: int | None = None
) -> tuple[str, list[int]]:
    """The planes of the structures in a slice, one below the other, and their places. A pixel has a bit for each kind.

    Beside the structure ``own``, the others show only their prediction.
    """
    planes: dict[int, np.ndarray] = {}
    for bit, each in enumerate(masks.values()):
        for index, mask in enumerate(each):
            is_wanted = own in (None, index) or not bit
            if mask and is_wanted and view.shows(mask, at, box):
                plane = view.sample_mask(mask, at, box, side=side).astype(np.uint8) << bit
                if plane.any():
                    planes[index] = planes[index] | plane if index in planes else plane
    present = sorted(planes)
    stack = [planes[index] for index in present] or [np.zeros((1, 1), np.uint8)]
    return exact(np.concatenate(stack)), present
