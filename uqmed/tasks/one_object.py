"""Segmentation of the one object that a case is about: the lesion in a picture, or the nodule at a position."""

from typing import Any

import numpy as np
from torch import Tensor

from uqmed.calibration.quality import OPTIONAL
from uqmed.inferers.crops import stacked
from uqmed.inferers.segmentation import SegmentationPrediction, binary_entropy
from uqmed.structures.shapes import CUT, LOOKS, SKEW, SPREAD, Space, columns, describe
from uqmed.tasks.base import Bounds
from uqmed.tasks.segmentation import Case, Segmentation

_PLAIN = ("compactness", "pieces", *LOOKS)


class OneObject(Segmentation):
    """A ``Segmentation`` whose row also gives the diameter of a ball with the object's volume, and its range.

    Args:
        by_shape: Whether the expected quality may also go by the mask's form, and by how it lies in the image.
        in_stack: Whether a case is a stack of slices that reaches an unknown way beyond its object. Scores and the
            check for shift then rest on the object's own slices, so that stacks of any length compare.
        options: Those of ``Segmentation``.

    Example:
        >>> task = OneObject(by_shape=True, in_stack=True, keep_central=True)
    """

    def __init__(self, *, by_shape: bool = False, in_stack: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.options |= {"by_shape": by_shape, "in_stack": in_stack}
        self.measures_masks = by_shape or in_stack

    def own_slices(self, prediction: SegmentationPrediction) -> slice | None:
        """Those of one stack that its mask spans, and for an empty mask the middle one. None where all count."""
        if not self.options["in_stack"] or len(prediction.size) != 3:
            return None
        if spans := [mask.box[2] for mask in prediction.masks if mask.count]:
            return slice(min(span.start for span in spans), max(span.stop for span in spans))
        return slice(prediction.size[2] // 2, prediction.size[2] // 2 + 1)

    def doubt(self, observation: Case) -> str:
        """Why a mask in a scan is not that of a whole object at its centre. A patch set's stacks end with it."""
        prediction = observation.prediction
        if observation.affines[0] is None or prediction.spatial_dims != 3 or not prediction.total:
            return ""
        span, slices = self.own_slices(prediction), prediction.size[2]
        if span and (span.start == 0 or span.stop == slices):
            return "The mask reaches the first or the last slice that was examined, so it may go on beyond them."
        if span and not span.start - 1 <= slices // 2 <= span.stop:
            return "The mask lies in other slices than the centre of those that were examined. Check the position."
        return ""

    def scores(self, prediction: SegmentationPrediction, images: Tensor) -> dict[str, Tensor]:
        scores = super().scores(prediction, images)
        if len(prediction.logits) > 1 or not self.measures_masks:
            return scores
        rows = [self._of_case(prediction.case(index), image[0]) for index, image in enumerate(images)]
        own = {name: prediction.features.new_tensor([row[name] for row in rows]) for name in rows[0]}
        return own if self.options["in_stack"] else scores | own

    def _of_case(self, prediction: SegmentationPrediction, image: Tensor) -> dict[str, float]:
        span = self.own_slices(prediction) or slice(None)
        scores = _of_slices(prediction, span) if self.options["in_stack"] else {}
        return scores | (_of_shape(prediction, image) if self.options["by_shape"] else {})

    def answers(self, observation: Case, bounds: Bounds) -> dict[str, str | float]:
        affine, prediction = observation.affines[0], observation.prediction
        if affine is None or prediction.spatial_dims != 3 or len(prediction.logits) > 1:
            return {}
        voxel = abs(np.linalg.det(affine[:3, :3]))
        return {
            name.replace("volume", "diameter") + "_mm": float(np.cbrt(6 / np.pi * voxel * float(voxels[0])))
            for name, voxels in bounds.volumes.items()
        }


def _of_slices(prediction: SegmentationPrediction, span: slice) -> dict[str, float]:
    """As ``Segmentation``'s, with sizes in voxels, since a share of the stack would measure its length."""
    logits, mask = (stacked(crops)[..., span] for crops in (prediction.logits, prediction.inside))
    probability, entropy = logits.float().sigmoid(), float(binary_entropy(logits.float()).sum())
    size, mass, peak = float(mask.sum()), float(probability.sum()), float(probability.max())
    soft_dice = 2 * float(probability[mask].sum()) / (size + mass) if size else 1 - peak
    return {
        "mean_entropy": entropy / logits.numel(),
        "size": np.log1p(size),
        "soft_dice": soft_dice,
        "soft_dice_gap": np.log(1.01 - soft_dice),
        "empty": float(not size),
        "peak": peak,
        "mass": np.log1p(mass),
        "entropy_per_mass": np.log((entropy + 1) / (mass + 1)),
    }


def _of_shape(prediction: SegmentationPrediction, image: Tensor) -> dict[str, float]:
    """Within the first two axes, where a stack's ends play no part. An empty mask has zeros."""
    mask, space = prediction.masks[0], Space.of(prediction.size, None)
    if len(prediction.size) == 3 and mask.count:  # its largest section
        place = int(mask.values.sum((0, 1)).argmax())
        image, space = image[..., mask.box[2].start + place], Space.of(prediction.size[:2], None)
        mask = mask.of(mask.values[..., place], mask.box[:2])
    shape = describe([mask], space, image.detach().float().cpu().numpy())[0]
    found = dict(zip(_PLAIN, columns(shape, *_PLAIN), strict=True)) | {
        "elongation": np.ptp(columns(shape, *SPREAD[:2])),
        "skew": np.abs(columns(shape, *SKEW[:2])).max(),
        "cut": columns(shape, *CUT[:2]).sum(),
    }
    return {OPTIONAL + name: float(np.nan_to_num(value)) for name, value in found.items()}
