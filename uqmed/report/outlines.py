"""The pictures of a segmentation: some slices of the whole, and single structures in three planes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from uqmed.inferers.segmentation import SegmentationPrediction, binary_entropy
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import exact, shaded
from uqmed.report.slices import SLICES, Preview, channel_note, choose_slices, describe, input_layer
from uqmed.report.views import Box, View
from uqmed.structures.masks import Mask, hull, sides, union
from uqmed.structures.names import FEW
from uqmed.structures.rows import Row, urgency
from uqmed.tasks.base import Bounds
from uqmed.tasks.mask_bounds import MaskBounds

Masks = Mapping[str, Sequence[Mask | None]]  # the prediction's, the reference's and the bounds'

_ALL_IN_PLANES, _WORST_IN_PLANES = 24, 10  # beyond the first number of structures, the second get their own pictures
_SLICES_OF_MANY, _PLANE_SIDE, _CELLS = 4, 112, 24


def segmentation_preview(
    observation: Observation[SegmentationPrediction], bounds: Bounds, affine: np.ndarray | None, units: Sequence[Row]
) -> Preview:
    prediction = observation.prediction
    view, masks = View.of(prediction.size, affine), dict[str, Sequence[Mask | None]](prediction=prediction.masks)
    masks |= {} if observation.label is None else {"reference": observation.annotation.masks}
    drawn = [mask for each in masks.values() for mask in each if mask and mask.count]
    if isinstance(bounds, MaskBounds):
        masks |= {
            name: [crop.mask for crop in crops] for name in ("inner", "outer") if (crops := getattr(bounds, name))
        }
    box = (
        view.around(tuple(view.spans(Mask(drawn[0].values, hull(*(one.box for one in drawn))))[1:]))
        if drawn
        else view.whole
    )  # type: ignore[arg-type]
    occupied = np.unique([at for mask in drawn for at in _filled(view, mask)]).astype(int)
    is_few = len(prediction.masks) <= FEW
    slices, start = choose_slices(view, occupied, prediction.uncertainty, box, SLICES if is_few else _SLICES_OF_MANY)
    shown = masks if is_few else {name: masks[name] for name in ("prediction", "reference") if name in masks}
    planes, present = zip(*(_flags(view, shown, at, box) for at in slices), strict=True)
    top = math.log(len(prediction.masks) + 1 if prediction.is_softmax else 2)
    entropy = view.sample(prediction.uncertainty, slices, box).max(1, keepdims=True)
    layers = {
        "input": input_layer(view, observation.image, slices, view.whole),
        "masks": list(planes),
        "uncertainty": [shaded(each, 0, top) for each in entropy],
    }
    preview = describe(view, slices, start) | {
        "kind": "categorical",
        "layers": layers,
        "top": top,
        "notes": channel_note("input", observation.image),
        "bits": list(masks),
        "structures": len(prediction.masks),
        "present": list(present),
    }
    if box != view.whole:
        layers["close_up"] = input_layer(view, observation.image, slices, box)
        preview["close_up"] = {"place": view.place(box), "aspect": view.aspect(box)}
    if prediction.spatial_dims == 3:
        worst = sorted((unit for unit in units if unit["decision"] or unit.get("dice") == 0), key=urgency)
        chosen = worst if len(worst) <= _ALL_IN_PLANES else worst[:_WORST_IN_PLANES]
        preview["planes"] = {str(unit["_index"]): _three_planes(observation, masks, affine, unit) for unit in chosen}
    return preview


def _filled(view: View, mask: Mask) -> np.ndarray:
    planes = mask.values[(None,) * (3 - mask.values.ndim)].transpose(view.axes)
    return np.flatnonzero(planes.any((1, 2))) + view.spans(mask)[0].start


def _flags(
    view: View, masks: Masks, at: int, box: Box, side: int | None = None, own: int | None = None
) -> tuple[str, list[int]]:
    """A bit for each mask, and the planes of the structures in the slice one below the other, with their places.

    Beside the structure ``own``, the others show only their prediction.
    """
    planes = {}
    for bit, each in enumerate(masks.values()):
        for index, mask in enumerate(each):
            if mask and at in view.spans(mask)[0] and (own in (None, index) or not bit):
                if (plane := view.sample_mask(mask, at, box, side=side)).any():
                    planes[index] = planes.get(index, 0) | plane.astype(np.uint8) << bit
    planes = planes or {0: view.sample_mask(Mask.empty(3), at, box, side=side).astype(np.uint8)}
    return exact(np.concatenate([planes[index] for index in sorted(planes)])), sorted(planes)


def _three_planes(
    observation: Observation[SegmentationPrediction], masks: Masks, affine: np.ndarray | None, unit: Row
) -> list[Preview]:
    prediction, index = observation.prediction, unit["_index"]
    seen = union(each[index] or Mask.empty(3) for name, each in masks.items() if name in ("prediction", "reference"))
    if prediction.masks[index].count:
        place = _most_doubtful(prediction, index)
    elif seen.count:
        place = _peak(seen.values, seen)
    else:
        middle = np.divide(prediction.size, 2)
        usual = np.array(unit.get("_usual_place", middle), float)
        place = np.where(np.isnan(usual), middle, usual).clip(0, np.subtract(prediction.size, 1)).astype(int).tolist()
    around = seen if seen.count else Mask(np.ones((1, 1, 1), bool), tuple(slice(at, at + 1) for at in place))
    planes = []
    for view in sorted(
        (View.of(prediction.size, affine, axis) for axis in range(3)), key=lambda view: view.plane or ""
    ):
        box, at = view.around(tuple(view.spans(around)[1:]), 1.5, 1), place[view.axes[0]]  # type: ignore[arg-type]
        flags, present = _flags(view, masks, at, box, _PLANE_SIDE, index)
        (image,) = input_layer(view, observation.image, np.array([at]), box, _PLANE_SIDE)
        lie = {"plane": view.plane, "edges": view.edges, "aspect": round(view.aspect(box), 3), "slice": at}
        planes.append(lie | {"input": image, "masks": flags, "present": present})
    return planes


def _most_doubtful(prediction: SegmentationPrediction, index: int) -> list[int]:
    """Where folds or probabilities doubt most. A hard mask is alike all round, so there a stray piece, or its middle."""
    mask = prediction.masks[index]
    if (
        prediction.folds
        and (disputed := union((fold[index] - mask) | (mask - fold[index]) for fold in prediction.folds)).count
    ):
        return _peak(disputed.values, disputed)
    if not prediction.by_distance:
        crop = prediction.log_odds[index]
        return _peak(binary_entropy(crop.within(mask.box).float())[0, 0].cpu().numpy(), mask)
    pieces, count = ndimage.label(mask.values, np.ones((3, 3, 3)))
    sizes = np.bincount(pieces[mask.values])
    stray = np.argsort(sizes)[-2] if count > 1 and np.sort(sizes)[-2] > 0.02 * mask.count else sizes.argmax()
    return _peak(pieces == stray, mask)


def _peak(values: np.ndarray, within: Mask) -> list[int]:
    """The voxel of a mask's box around which the values are highest."""
    steps = [max(side // _CELLS, 1) for side in sides(within.box)]
    thinned = values[tuple(slice(None, None, step) for step in steps)].astype(np.float32)
    smooth = ndimage.gaussian_filter(thinned, np.divide(thinned.shape, 8), mode="constant") * (thinned > 0)
    peak = np.unravel_index(smooth.argmax(), smooth.shape)
    return [int(span.start + at * step) for span, at, step in zip(within.box, peak, steps, strict=True)]
