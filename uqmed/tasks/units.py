"""Measuring a segmentation's structures and lesions, on the grid that they are written on."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from scipy import ndimage

from uqmed.calibration.lesions import OVERLAP
from uqmed.calibration.structure_model import dice_logit
from uqmed.calibration.units import Candidates, Truths, Units
from uqmed.inferers.segmentation import SegmentationPrediction, binary_entropy
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import Pair, dices, pairs_of
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import masks_by_value
from uqmed.structures.shapes import Space, columns, describe
from uqmed.structures.surfaces import compare_surfaces

SURFACE_TOLERANCE = 2.0  # mm, or pixels
SMALLEST_LESION = 14.0  # mm³, as a ball of 3 mm has
_PROPOSED_FROM = float(np.log(0.1 / 0.9))


def measure_units(observation: Observation[SegmentationPrediction], structures: Structures, is_metric: bool) -> Units:
    """Of one case. ``is_metric`` asks for millimetres, which it gets if the case has them."""
    prediction, affine = observation.prediction, observation.affines[0] if is_metric else None
    space = Space.of(prediction.size, affine)
    has_image = observation.has_image and observation.image.shape[2:] == prediction.size
    image = observation.image[0, 0].detach().float().cpu().numpy() if has_image else None
    shapes = describe(prediction.masks, space, image)
    pairs = [None] * len(structures) if observation.label is None else pairs_of(observation)
    smallest = SMALLEST_LESION / space.voxel if affine is not None and len(space.long_axes) == 3 else 1
    lesions = {
        index: _candidates(prediction, index, space, smallest, pairs[index], observation)
        for index in structures.judged
        if structures[index].is_lesion
    }
    truths = None if observation.label is None else _truths(observation, pairs, space, image, affine is not None)
    evidence = _evidence(prediction, shapes, space)
    return Units(shapes, evidence, space, affine is not None, lesions, truths, observation.unlisted)


def _evidence(prediction: SegmentationPrediction, shapes: np.ndarray, space: Space) -> dict[str, np.ndarray]:
    """Each is high for a good mask."""
    found, per_area = {}, np.log(space.voxel) - columns(shapes, "area")[:, 0]
    if not prediction.by_distance:
        sums = {name: values[0].double().cpu().numpy() for name, values in prediction.sums.items()}
        entropy = np.array([float(binary_entropy(crop.values.float()).sum()) for crop in prediction.log_odds])
        found["soft_dice"] = _near_one(2 * sums["mass_in_mask"] / (sums["size"] + sums["mass"] + 1e-9))
        found |= {"doubt": -np.log(sums["wrong"] + 1e-3) - per_area, "entropy": -np.log(entropy + 1e-3) - per_area}
    if prediction.agreements is not None:
        found["agreement"] = _near_one(prediction.agreements[0].double().cpu().numpy())
    if prediction.folds:
        each = (_of_folds(mask, members) for mask, *members in zip(prediction.masks, *prediction.folds, strict=True))
        found |= dict(zip(("fold_dice", "fold_lowest", "fold_volumes"), np.transpose([*each]), strict=True))
    return found


def _near_one(dice: np.ndarray) -> np.ndarray:
    return -np.log(1.002 - dice)


def _of_folds(mask: Mask, members: Sequence[Mask]) -> tuple[float, ...]:
    """One member alone is compared with the deployed mask. A member that lacks the structure has a Dice of 0."""
    pairs = combinations(members if len(members) > 1 else [mask, *members], 2)
    pairwise = np.nan_to_num([first.dice(second) for first, second in pairs])
    lowest = np.nan_to_num([mask.dice(member) for member in members]).min()
    volumes = [one.count for one in (mask, *members)]
    return *dice_logit(np.array([pairwise.mean(), lowest])), -np.log(np.std(volumes) / (np.mean(volumes) + 1) + 0.02)


def _truths(
    observation: Observation, pairs: Sequence[Pair | None], space: Space, image: np.ndarray | None, is_metric: bool
) -> Truths:
    distances, ignored = np.full((len(pairs), 4), np.nan), observation.annotation.ignored
    tolerance = SURFACE_TOLERANCE * (1 if is_metric else space.spacing.max())
    for index, pair in enumerate(pairs):
        if pair and pair.mask.count and pair.truth.count:
            distances[index] = compare_surfaces(pair.mask, pair.truth, space.shape, space.spacing, tolerance, ignored)
    wholes = [pair.truth if pair and pair.is_whole else None for pair in pairs]
    return Truths(
        is_annotated=np.array([pair is not None for pair in pairs]),
        dice=dices(pairs),
        voxels=np.array([mask.count if mask else np.nan for mask in wholes]),
        shapes=describe(wholes, space, image),
        distances=distances,
    )


def _candidates(
    prediction: SegmentationPrediction,
    index: int,
    space: Space,
    smallest: float,
    pair: Pair | None,
    observation: Observation,
) -> Candidates:
    """They are fixed once, as components would merge under other thresholds."""
    mask, log_odds = prediction.masks[index], prediction.log_odds[index]
    pieces = _pieces(mask if prediction.by_distance else mask | log_odds.map(torch.gt, _PROPOSED_FROM).mask, smallest)
    voxels = np.array([piece.count for piece in pieces], float)
    features = {
        "volume": np.log(voxels * space.voxel),
        "share": np.log(voxels / voxels.max(initial=1)),
        "roundness": np.array([piece.values.mean() for piece in pieces]),
    }
    if not prediction.by_distance:
        values = [log_odds.at(piece).float().clamp(-10, 10) for piece in pieces]
        features["mean"] = np.array([float(each.sigmoid().mean()) for each in values])
        features["peak"] = np.array([float(each.max()) for each in values])
    if prediction.folds:
        features["folds"] = (
            np.array([np.mean([one.shared(fold[index]) for fold in prediction.folds]) for one in pieces]) / voxels
        )
    found = features, voxels, _centres(pieces, space), np.array([piece.shared(mask) > 0 for piece in pieces], bool)
    if pair is None:
        return Candidates(*found)
    lesions, known = _pieces(pair.truth, smallest), [piece - observation.annotation.ignored for piece in pieces]
    covers = np.array([[piece.shared(one) / one.count for one in lesions] for piece in known])
    return Candidates(
        *found,
        is_true=np.array([piece.shared(pair.truth) >= OVERLAP * piece.count for piece in known], bool),
        covers=covers.reshape(len(pieces), len(lesions)),
        true_voxels=np.array([lesion.count for lesion in lesions], float),
        true_places=_centres(lesions, space),
    )


def _pieces(mask: Mask, smallest: float) -> list[Mask]:
    """Voxels that touch at a corner are one lesion. The largest comes first."""
    if not mask.count:
        return []
    pieces = masks_by_value(ndimage.label(mask.values, np.ones((3,) * mask.values.ndim))[0]).values()
    corner = np.array([span.start for span in mask.box])
    placed = (
        Mask.of(piece.values, corner + [span.start for span in piece.box])
        for piece in pieces
        if piece.count >= smallest
    )
    return sorted(placed, key=lambda piece: -piece.count)


def _centres(pieces: Sequence[Mask], space: Space) -> np.ndarray:
    centres = [np.add(ndimage.center_of_mass(piece.values), [span.start for span in piece.box]) for piece in pieces]
    return np.reshape(centres, (len(pieces), len(space.shape)))
