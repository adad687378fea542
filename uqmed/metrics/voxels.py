"""How well a segmentation's probabilities describe its voxels. Only the crops are visited."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from uqmed.categorical import MAX_NLL, as_float
from uqmed.inferers.blocks import blocks, spans
from uqmed.inferers.crops import Crop
from uqmed.inferers.softmax import Softmax
from uqmed.metrics import statistics
from uqmed.metrics.statistics import Statistics, total
from uqmed.structures.masks import Mask, hull

_BINS = 15

Regions = Mapping[str, Tensor | None]  # for each prefix of names, the voxels that count; None for all


def of_classes(logits: Sequence[Crop], truth: Tensor, regions: Regions) -> Statistics:
    """``truth`` is a map of the classes' numbers."""

    def parts() -> Iterator[Statistics]:
        for span in spans(truth):
            softmax, true = Softmax([crop.block(span) for crop in logits]), truth[span]
            background = softmax.log_background
            log_true, squares = torch.where(true == 0, background, -MAX_NLL), (2 * background).clamp_min(-60).exp()
            likeliest = torch.zeros_like(true)
            for index, crop in reversed(softmax.present):
                log_probability, box = (
                    softmax.log_probability(crop).clamp_min(-30),
                    (slice(None), slice(None), *crop.box),
                )
                log_true[box] = torch.where(true[box] == index + 1, log_probability, log_true[box])
                squares[box] += (2 * log_probability).exp()
                likeliest[box].masked_fill_(softmax.is_likeliest(crop) & (crop.values > 0), index + 1)
            squared_error = (squares - 2 * log_true.exp() + 1) / (len(logits) + 1)
            maps = -log_true, squared_error, softmax.log_confidence.exp(), as_float(likeliest != true)
            yield from (_sums(name, maps, None if region is None else region[span]) for name, region in regions.items())

    return total(parts())


def of_labels(logits: Sequence[Crop], truths: Sequence[Mask | None], regions: Regions) -> Statistics:
    """Each annotated structure's voxels count. Those outside its crop and its reference are surely right."""
    sizes = {
        name: np.prod(logits[0].size) if region is None else int(region.count_nonzero())
        for name, region in regions.items()
    }

    def parts() -> Iterator[Statistics]:
        for crop, truth in ((crop, truth) for crop, truth in zip(logits, truths, strict=True) if truth):
            box = hull(crop.box, truth.box)
            values = crop.within(box).float()
            true = torch.from_numpy(np.ascontiguousarray(truth.within(box)))[None, None].to(values.device)
            areas = [true if region is None else region[:, :, *box] for region in regions.values()]
            rest = dict(sizes)
            for block, true_block, *area_blocks in blocks(values, true, *areas):
                maps = _of_labels(block, true_block)
                for (name, region), area in zip(regions.items(), area_blocks, strict=True):
                    yield (sums := _sums(name, maps, None if region is None else area))
                    rest[name] -= sums[name + "nll"][1]
            for name, count in rest.items():
                sure = np.outer(np.full(3, count), np.arange(_BINS) == _BINS - 1)
                yield {
                    name + "nll": np.array([0, count]),
                    name + "brier": np.array([0, count]),
                    name + "by_confidence": sure,
                }

    return total(parts())


def of_answer(logits: Tensor, truth: Tensor, exclusive: bool) -> Statistics:
    """The same sums of a classifier's (1, class) logits."""
    if not exclusive:
        nll, *others = _of_labels(logits.float(), truth)
        return _sums("", (nll.mean(1), *others), None)
    log_probability = logits.float().log_softmax(1)
    errors, wrong = (log_probability.exp() - as_float(truth)).square(), ~truth.gather(1, logits.argmax(1, keepdim=True))
    return _sums("", (-log_probability[truth], errors, log_probability.exp().amax(1), as_float(wrong)), None)


def _sums(prefix: str, maps: Sequence[Tensor], region: Tensor | None) -> Statistics:
    places = None if region is None else region.flatten().nonzero()[:, 0]
    nll, squared_error, confidence, wrong = (
        each.flatten() if places is None else each.flatten()[places] for each in maps
    )
    # A block's float32 sum is pairwise, and good to seven digits. Blocks add up in float64.
    means = {"nll": nll.clamp_max(MAX_NLL), "brier": squared_error}
    sums = {prefix + name: np.array([float(values.sum()), values.numel()]) for name, values in means.items()}
    return sums | {prefix + "by_confidence": by_confidence(confidence, wrong)}


def by_confidence(confidence: Tensor, wrong: Tensor) -> np.ndarray:
    """For each bin the count, the summed confidence and the number that are right, given 1 where a voxel is wrong."""
    # Wrong voxels get bins of their own, which spares a third pass over all voxels.
    bins = (confidence * _BINS).clamp_max_(_BINS - 1).add_(wrong, alpha=_BINS).to(torch.uint8)
    right, mistaken = np.hsplit(statistics.binned(bins.flatten(), 2 * _BINS, confidence.flatten()), 2)
    return np.vstack([right + mistaken, right[0]])


def _of_labels(logits: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each voxel's NLL, squared error and confidence, and 1 where it is wrong, from one exponential.

    That is bounded, since arithmetic near underflow is slow.
    """
    size = logits.abs()
    wrong = logits.sign().clamp_min_(0).sub_(as_float(reference)).abs_()
    odds = size.clamp_max(40).neg_().exp_()
    confidence = (1 + odds).reciprocal_()
    nll = odds.log1p().addcmul_(wrong, size)
    return nll, odds.mul_(confidence).sub_(wrong).square_(), confidence, wrong
