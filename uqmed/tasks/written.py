"""A segmentation's maps as they are written. A few structures' bounds have a channel each, and many share maps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from uqmed.inferers.predictions import Prediction
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import layered, whole
from uqmed.structures.names import FEW
from uqmed.tasks.mask_bounds import MaskBounds


def written_maps(prediction: SegmentationPrediction, bounds: MaskBounds, structures: Structures) -> dict[str, Tensor]:
    deployed, is_few = prediction.deployed, len(structures) <= FEW
    maps = {"prediction": as_written(prediction.masks, structures, prediction) if deployed is None else deployed}
    maps["uncertainty"] = prediction.uncertainty
    for name, crops in (("lower", bounds.inner), ("upper", bounds.outer)):
        if crops:
            maps[name] = (
                getattr(bounds, name) if is_few else as_written([c.mask for c in crops], structures, prediction)
            )
    return maps | ({"probability": prediction.structure_probability} if is_few else {})


def as_written(masks: Sequence[Mask | None], structures: Structures, like: SegmentationPrediction) -> Tensor:
    """Label maps with the user's own values, and further layers for overlaps. A few labels have a channel each."""
    if like.exclusive or len(structures) > FEW or len(structures) == 1:
        return torch.from_numpy(layered(masks, structures.written_values, like.size))[None]
    channels = [(mask or Mask.empty(len(like.size))).within(whole(like.size)) for mask in masks]
    return torch.from_numpy(np.stack(channels)).byte()[None]


def names_in(map_name: str, structures: Structures | None, prediction: Prediction) -> dict[int, str]:
    """Those of a written map's values, where these are the structures' own."""
    if not (structures and structures.is_named and isinstance(prediction, SegmentationPrediction)):
        return {}
    is_many = len(structures) > FEW
    has_values = {
        "prediction": (is_many or prediction.exclusive) and prediction.deployed is None,
        "label": is_many or prediction.exclusive,
        **dict.fromkeys(("lower", "upper"), is_many),
    }
    return dict(zip(structures.written_values, structures.names, strict=True)) if has_values.get(map_name) else {}
