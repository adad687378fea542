"""Where to look at a structure."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from uqmed.inferers.segmentation import SegmentationPrediction, binary_entropy
from uqmed.structures.masks import Box, Mask, sides, union
from uqmed.structures.rows import LESIONS, STRUCTURES, Row

_CELLS = 24  # along each side of a structure, among which the peak is sought
_STRAY = 0.02  # the share of a plausible structure from which a piece of it is worth a look


class Place(NamedTuple):
    voxel: list[int]
    words: str  # what is there, to follow "The red marks show"


def with_worst_lesions(row: Row) -> list[Row]:
    """A case's structures, each with the ``_lesion`` to look at: the least likely doubted, or the largest missed."""
    lesions = [one for one in row.get(LESIONS, ()) if one["decision"] != "keep"]
    lesions.sort(key=lambda one: (one["decision"] == "doubt", -(one["chance"] or 0), one["volume"]))
    worst = {one["structure"]: {"_lesion": one} for one in lesions}
    return [unit | worst.get(unit["structure"], {}) for unit in row.get(STRUCTURES, ())]


def most_doubtful(prediction: SegmentationPrediction, unit: Row, reference: Mask | None) -> Place:
    """A hard mask is alike all round, so without folds or a stray piece there is only its middle."""
    index, last = unit["_index"], np.subtract(prediction.size, 1)
    mask = prediction.masks[index]
    if lesion := unit.get("_lesion"):
        return Place(np.clip([lesion[axis] for axis in "ijk"], 0, last).tolist(), f"lesion {lesion['lesion']}")
    if not mask.count:
        if reference and reference.count:
            return Place(_peak(reference.values, reference.box), "the middle of the reference")
        usual = np.array(unit.get("_usual_place", [None]), float)
        if np.isfinite(usual).all():
            words = "where it usually lies" if (usual == usual.clip(0, last)).all() else "the nearest edge of the scan"
            return Place(usual.clip(0, last).astype(int).tolist(), words)
        return Place((last // 2).tolist(), "the middle of the scan")
    if unit.get("_finding") and (piece := _stray_piece(mask, 0)):
        return Place(_peak(piece.values, piece.box), "a piece apart from the rest")
    disputes = [(fold[index] - mask) | (mask - fold[index]) for fold in prediction.folds]
    if disputes and (disputed := union(disputes)).count:
        return Place(_peak(disputed.values, disputed.box), "where the folds disagree most")
    if not prediction.by_distance:
        entropy = binary_entropy(prediction.log_odds[index].within(mask.box).float())[0, 0].cpu().numpy()
        if entropy.any():
            return Place(_peak(entropy, mask.box), "where the probabilities are least sure")
    if piece := _stray_piece(mask, _STRAY):
        return Place(_peak(piece.values, piece.box), "a piece apart from the rest")
    return Place(_peak(mask.values, mask.box), "its middle, as a mask alone shows no doubt")


def _stray_piece(mask: Mask, least_share: float) -> Mask | None:
    """The one that is both large and far from the largest."""
    pieces, count = ndimage.label(mask.values, np.ones((3, 3, 3)))
    if count < 2:
        return None
    sizes, boxes = np.bincount(pieces[mask.values])[1:], ndimage.find_objects(pieces)
    centres = np.array([[span.start + span.stop for span in box] for box in boxes])
    weights = (1 + np.linalg.norm(centres - centres[sizes.argmax()], axis=1)) * np.cbrt(sizes)
    weights[sizes.argmax()] = weights[sizes <= least_share * mask.count] = 0
    return Mask.of(pieces == weights.argmax() + 1, mask.box) if weights.any() else None


def _peak(values: np.ndarray, box: Box) -> list[int]:
    """The voxel around which the values are highest, among those that have any."""
    steps = [max(side // _CELLS, 1) for side in sides(box)]
    thinned = values[tuple(slice(None, None, step) for step in steps)].astype(np.float32)
    if thinned.any():
        thinned = ndimage.gaussian_filter(thinned, np.divide(thinned.shape, 8), mode="constant") * (thinned > 0)
    else:
        thinned, steps = values, [1] * values.ndim
    peak = np.unravel_index(thinned.argmax(), thinned.shape)
    return [int(span.start + at * step) for span, at, step in zip(box, peak, steps, strict=True)]
