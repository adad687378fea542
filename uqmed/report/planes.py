"""Single structures in three planes."""

from collections.abc import Iterator, Sequence

import numpy as np

from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import compact
from uqmed.report.flags import Masks, flags
from uqmed.report.places import most_doubtful
from uqmed.report.slices import Preview, window
from uqmed.report.views import View
from uqmed.structures.masks import Mask, hull
from uqmed.structures.names import MOST_STRUCTURES
from uqmed.structures.rows import Row, urgency

ALL_RANKS = 2 * MOST_STRUCTURES

_SIDE = 128
_CONTEXT, _CONTEXT_OF_FINDING = 1.6, 2.5  # a wrong side or place shows only beside other anatomy
_FLATTEST = 1.5  # width ÷ height of a view whose spacing is unknown, as a stack of few slices would be a strip
_NARROWEST = 0.15  # of the window that holds the whole pictures


def structures_in_planes(
    observation: Observation[SegmentationPrediction],
    masks: Masks,
    affine: np.ndarray | None,
    units: Sequence[Row],
    ranks: int,
) -> dict[str, Preview]:
    """By the structures' places, those with a rank below ``ranks``."""
    views = [View.of(observation.prediction.size, affine, axis) for axis in range(3)]
    views.sort(key=lambda view: view.plane or "")
    spacing = np.ones(3) if affine is None else np.linalg.norm(affine[:3, :3], axis=0)
    return {
        str(unit["_index"]): {"rank": rank} | _three_planes(observation, masks, views, spacing, unit)
        for rank, unit in _ranked(units)
        if rank < ranks
    }


def _ranked(units: Sequence[Row]) -> Iterator[tuple[int, Row]]:
    """A case's worst structure has 0. Those that are in order rank behind all doubts of all cases."""
    shown = (unit for unit in units if unit["decision"] or unit.get("failed") or "_lesion" in unit)
    for place, unit in enumerate(sorted(shown, key=lambda unit: (_is_in_order(unit), urgency(unit)))):
        yield place + (MOST_STRUCTURES if place and _is_in_order(unit) else 0), unit


def _is_in_order(unit: Row) -> bool:
    return unit["decision"] != "review" and not unit.get("failed")


def _three_planes(
    observation: Observation[SegmentationPrediction],
    masks: Masks,
    views: Sequence[View],
    spacing: np.ndarray,
    unit: Row,
) -> Preview:
    index = unit["_index"]
    reference = masks["reference"][index] if "reference" in masks else None
    voxel, words = most_doubtful(observation.prediction, unit, reference)
    own = [mask for mask in (masks["prediction"][index], reference) if mask and mask.count]
    extent = hull(tuple(slice(at, at + 1) for at in voxel), *(mask.box for mask in own))
    if lesion := unit.get("_lesion"):  # the others may lie anywhere
        reach = np.ceil(np.cbrt(lesion["volume"]) / spacing).astype(int)
        extent = tuple(slice(at - by, at + by + 1) for at, by in zip(voxel, reach, strict=True))
    context = _CONTEXT_OF_FINDING if unit.get("_finding") else _CONTEXT
    planes, images, inside = [], [], []
    for view in views:
        box, at = view.around(view.spans(extent)[1:], context, 1) if own else view.whole, voxel[view.axes[0]]
        encoded, present = flags(view, masks, at, box, _SIDE, index)
        images.append(view.sample(observation.image[:, :1], np.array([at]), box, side=_SIDE)[0, 0])
        inside += [images[-1][view.sample_mask(mask, at, box, side=_SIDE)] for mask in own or [Mask.empty(3)]]
        aspect = min(view.aspect(box), _FLATTEST) if observation.affines[0] is None else view.aspect(box)
        lie = {"plane": view.plane, "edges": view.edges, "aspect": round(aspect, 3), "slice": at}
        planes.append(lie | {"mark": view.point(voxel, box), "masks": encoded, "present": present})
    levels = _window(np.concatenate([image.ravel() for image in images]), np.concatenate(inside))
    for plane, image in zip(planes, images, strict=True):
        plane["input"] = compact(image, *levels)
    return {"where": words, "views": planes}


def _window(everything: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """Around the structure's own levels, since a window from air to bone shows no soft tissue."""
    least, most = window(everything[None, None])
    if not len(inside):
        return least, most
    low, middle, high = np.quantile(inside.astype(np.float32), [0.05, 0.5, 0.95]).tolist()
    reach = max(2 * (high - low), _NARROWEST * (most - least))
    low, high = max(middle - reach, min(least, low)), min(middle + reach, max(most, high))
    return (low, high) if high > low else (least, most)
