"""The pictures of a segmentation: some slices of the whole, and single structures in three planes."""

import math
from collections.abc import Sequence

import numpy as np

from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import shaded
from uqmed.report.flags import BOUNDS, flags, masks_to_show
from uqmed.report.planes import structures_in_planes
from uqmed.report.slices import SLICES, Preview, channel_note, choose_slices, describe, input_layer, spread
from uqmed.report.views import View
from uqmed.structures.masks import Mask, hull
from uqmed.structures.names import FEW
from uqmed.structures.rows import Row
from uqmed.tasks.base import Bounds

_MANY, _SLICES_OF_MANY, _SIDE_OF_MANY = 24, 3, 160  # the room goes to their three planes
_CONTEXT_OF_SEVERAL, _GAIN_OF_SEVERAL = 1.2, 0.7


def segmentation_preview(
    observation: Observation[SegmentationPrediction],
    bounds: Bounds,
    affine: np.ndarray | None,
    units: Sequence[Row],
    ranks: int,
) -> Preview:
    prediction, masks = observation.prediction, masks_to_show(observation, bounds)
    view, count, is_volume = View.of(prediction.size, affine), len(prediction.masks), _is_volume(prediction.size)
    drawn = [mask for name in ("prediction", "reference") for mask in masks.get(name, ()) if mask and mask.count]
    box = view.whole
    if drawn:
        tight = view.spans(hull(*(mask.box for mask in drawn)))[1:]
        box = view.around(tight) if count == 1 else view.around(tight, _CONTEXT_OF_SEVERAL, _GAIN_OF_SEVERAL)
    occupied = np.unique([at for mask in drawn for at in _filled(view, mask)]).astype(int)
    most, side = (_SLICES_OF_MANY, _SIDE_OF_MANY) if count > _MANY and is_volume else (SLICES, None)
    layers, preview = dict[str, list[str]](), Preview()
    if prediction.by_distance:  # its uncertainty is only the distance from the outline
        slices = spread(occupied if len(occupied) else np.arange(view.shape[0]), most)
        counts = np.array([sum(view.shows(mask, at, box) for mask in drawn) for at in slices])
        start = int(spread(np.flatnonzero(counts == counts.max()), 1)[0])
    else:
        slices, start = choose_slices(view, occupied, prediction.uncertainty, box, most)
        preview["top"] = math.log(count + 1 if prediction.is_softmax else 2)
        entropy = view.sample(prediction.uncertainty, slices, box, side=side).max(1, keepdims=True)
        layers["uncertainty"] = [shaded(each, 0, preview["top"]) for each in entropy]

    shown = {name: each for name, each in masks.items() if name not in BOUNDS or count <= FEW or not is_volume}
    planes, present = zip(*(flags(view, shown, at, box, side) for at in slices), strict=True)
    layers |= {"input": input_layer(view, observation.image, slices, view.whole, side), "masks": list(planes)}
    if box != view.whole:
        layers["close_up"] = input_layer(view, observation.image, slices, box, side)
        preview["close_up"] = {"place": view.place(box), "aspect": view.aspect(box)}
    if is_volume:
        preview["planes"] = structures_in_planes(observation, masks, affine, units, ranks)
    notes = channel_note("input", observation.image)
    if not (observation.has_image or view.sample(observation.image, slices, view.whole, side=32).any()):
        notes, preview["blank"] = ["The case has no image, so its masks stand on black."], True
    if len(shown) < len(masks):
        notes.append("Inner and outer masks are drawn in the three planes alone.")
    facts = {"kind": "categorical", "bits": list(masks), "structures": count, "present": list(present)}
    return describe(view, slices, start) | preview | facts | {"layers": layers, "notes": notes}


def _is_volume(size: Sequence[int]) -> bool:
    return len(size) == 3 and min(size) > 1


def _filled(view: View, mask: Mask) -> np.ndarray:
    planes = mask.values[(None,) * (3 - mask.values.ndim)].transpose(view.axes)
    return np.flatnonzero(planes.any((1, 2))) + view.spans(mask.box)[0].start
