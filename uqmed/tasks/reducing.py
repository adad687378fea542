"""A segmentation's logits, whole or in slabs, become a crop for each structure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import chain

from torch import Tensor

from uqmed import categorical
from uqmed.calibration.scales import HIGHEST_TEMPERATURE
from uqmed.inferers.cropping import Cropper, Extent, crop_labels, is_small, whole_logits
from uqmed.inferers.crops import NOTHING, Crop
from uqmed.inferers.predictions import Categorical, CategoricalPrediction
from uqmed.inferers.segmentation import SegmentationPrediction, entropy_of_many, masks_of
from uqmed.inferers.slabs import Joined
from uqmed.structures.masks import Box, bounding_box, whole
from uqmed.structures.names import FEW
from uqmed.tasks.base import Needs

# How far below the likeliest class a crop follows a logit: to a probability of 10⁻⁷, and well past any threshold.
_DEPTH, _PAST_A_THRESHOLD = 16.0, 8.0

# Many classes on a large grid are followed to a twentieth of the likeliest's probability, and REACH voxels on.
_MANY_LOGITS, _NEAR_DEPTH = 2**26, 3.0
REACH = 8


def reduced(slabs: Iterator[CategoricalPrediction], size: Sequence[int], needs: Needs) -> SegmentationPrediction:
    slab = next(slabs)
    exclusive, channels = slab.exclusive, slab.logits.shape[1]
    is_label_map = not slab.plain_logits.is_floating_point()
    names = ["logits"] if is_label_map or slab.plain_logits is slab.logits else ["logits", "plain_logits"]
    is_many = channels - exclusive > FEW and channels * math.prod(size) > _MANY_LOGITS
    reach = reach_of(needs.scales) if is_many else 0
    extent = _extent(channels - exclusive, reach, needs)
    crops: Sequence[Sequence[Crop]]
    joined: dict[str, Tensor | None] = {}
    if slab.logits.shape[2:] == tuple(size) and is_small(channels * math.prod(size)):
        crops = [whole_logits(slab[name], exclusive) for name in names]
    else:
        # A lone structure may fill the map, and of its plain logits only the mask is read.
        takes_mask = channels - exclusive == 1 and not (needs.plain or is_label_map)
        names = names[:1] if takes_mask else names
        cropper, wholes = Cropper(size, exclusive, extent), defaultdict[str, Joined](lambda: Joined(size[0]))
        for slab in chain([slab], slabs):  # noqa: B020 (the last has the case's numbers)
            cropper.add(*(slab[name] for name in names))
            for name, maps in _further_maps(slab, needs, takes_mask):
                wholes[name].add(maps)
            if reach:  # the crops' own would step where each ends
                wholes["entropy_of_all"].add(entropy_of_many(slab.logits, exclusive))
        crops, joined = cropper.crops(), {"logit_variance": None} | {name: one.map for name, one in wholes.items()}
    logits = crops[0]
    plain = crop_labels(slab.plain_logits, extent.margin, extent.needed) if is_label_map else crops[-1]
    if (mask := joined.pop("mask", None)) is None:
        masks = masks_of(logits if slab.use_mean else plain, exclusive)
    else:
        box = bounding_box(mask[:, 0].any(0).cpu().numpy()) or logits[0].box
        masks = [Crop(mask, whole(size), size, NOTHING).in_box(box)]
    shared = {field.name: slab[field.name] for field in fields(Categorical)} | joined
    return SegmentationPrediction.around(masks, logits, plain_logits=plain if needs.plain else logits, **shared)


def _further_maps(slab: CategoricalPrediction, needs: Needs, takes_mask: bool) -> Iterator[tuple[str, Tensor]]:
    for name in ("mutual_information", "logit_variance") if needs.everything else ("mutual_information",):
        if (maps := slab[name]) is not None:
            yield name, maps if maps.shape[1] <= FEW else maps.amax(1, keepdim=True)  # as their entropy is one map
    if takes_mask:
        yield "mask", categorical.masks(slab.raw, slab.exclusive)


def reach_of(scales: Mapping[str, float]) -> int:
    """0 for a model whose thresholds were set without one."""
    return int(scales.get("reach", 0 if scales else REACH))


def _extent(structures: int, reach: int, needs: Needs) -> Extent:
    scales, label, support = needs.scales, needs.label, needs.regrid.support if needs.regrid else 0
    if reach:
        # It follows from the unscaled logits alone, so calibration and later cases are treated alike.
        depths = _NEAR_DEPTH / scales.get("scale", 1), _NEAR_DEPTH
        return Extent(depths, max(reach, support), [None] * structures)
    margins = [value for name, value in needs.thresholds.items() if name.startswith(("inner", "outer"))]
    depth = max(_DEPTH, max(margins, default=0) + _PAST_A_THRESHOLD)
    if label is None:
        return Extent((depth, depth), support, [None] * structures)
    # Metrics divide by temperatures, of which calibration has yet to try all.
    depth *= max(1, scales.get("plain_temperature", HIGHEST_TEMPERATURE), 1 / scales.get("scale", 1))
    # With the true structure in each crop, the losses at all thresholds are exact.
    needed: list[Box | None] = [truth.box if truth and truth.count else None for truth in label.masks]
    if needs.regrid:
        needed = [box and needs.regrid.inverse().covering(box) for box in needed]
    return Extent((depth, depth), support, needed)
