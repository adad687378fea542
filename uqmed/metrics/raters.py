"""A segmentation's uncertainty against the disagreement of several raters."""

from itertools import combinations, product

import numpy as np
import torch

from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics import regions, statistics
from uqmed.metrics.overlap import mean_of_known
from uqmed.metrics.statistics import Statistics, counted
from uqmed.structures.masks import Annotation, Mask, padded, sides, union

_LEVEL_SETS = np.log([1 / 7, 3 / 5, 5 / 3, 7]).tolist()  # the log odds of 1/8, 3/8, 5/8 and 7/8


def against_raters(prediction: SegmentationPrediction, annotation: Annotation) -> Statistics:
    """The generalised energy distance takes level sets of the probability as samples, which every method has."""
    if not (shared := [index for index, masks in enumerate(zip(*annotation.raters, strict=True)) if all(masks)]):
        return {}
    truths = [[rater[index] - annotation.ignored for index in shared] for rater in annotation.raters]  # type: ignore[operator]
    samples = [
        [prediction.log_odds[index].map(torch.gt, level).mask - annotation.ignored for index in shared]
        for level in _LEVEL_SETS
    ]

    def distance(first: list[list[Mask]], second: list[list[Mask]]) -> float:
        scores = (_dice(*pair) for pair in product(first, second))
        return 1 - float(np.mean([mean_of_known(dice / (2 - dice), 1) for dice in scores]))

    anything = union([*prediction.masks, *(mask for rater in truths for mask in rater)])
    box = padded(anything.box, regions.NEAR, annotation.shape)
    near = regions.near(torch.from_numpy(anything.within(box).copy())[None, None])[0, 0]
    variances = (np.var([mask.within(box) for mask in opinions], axis=0) for opinions in zip(*truths, strict=True))
    disagreement = torch.from_numpy(sum(variances, np.zeros(sides(box))) / len(shared))
    entropy = prediction.uncertainty[0][(slice(None), *box)].mean(0).cpu()
    return {
        "ged": counted(2 * distance(samples, truths) - distance(samples, samples) - distance(truths, truths)),
        "rater_dice": counted(float(np.mean([mean_of_known(_dice(*pair), 1) for pair in combinations(truths, 2)]))),
        "rater_moments": statistics.co_moments(entropy[near], disagreement[near]),
    }


def _dice(first: list[Mask], second: list[Mask]) -> np.ndarray:
    return np.array([mask.dice(other) for mask, other in zip(first, second, strict=True)])
