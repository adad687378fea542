"""The compact prediction that a segmentation's logits are reduced to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed import categorical
from uqmed.categorical import as_float, totals
from uqmed.inferers.blocks import blocks, blockwise, spans
from uqmed.inferers.crops import NOTHING, Crop, stacked
from uqmed.inferers.predictions import Categorical
from uqmed.inferers.softmax import Softmax
from uqmed.regrid import Regrid
from uqmed.structures.masks import Mask, hull, masks_by_value, whole
from uqmed.structures.names import FEW

_CACHED_LOGITS = 2**17


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentationPrediction(Categorical):
    """For each structure a crop of its logit, and its mask in the same box. All else is derived from them once.

    Two exclusive classes are one structure, whose logit is their difference.
    """

    logits: Sequence[Crop]
    plain_logits: Sequence[Crop]
    inside: Sequence[Crop]
    is_postprocessed: bool = False  # the masks no longer follow from the logits
    deployed: Tensor | None = None  # the labels as the user's own postprocessing numbers them
    by_distance: bool = False  # the logits are those of hard masks: the distance to each one's own outline
    folds: Sequence[Sequence[Mask]] = ()  # the masks of further folds or models
    entropy_of_all: Tensor | None = None  # where the crops leave out classes that still have some probability

    @classmethod
    def around(cls, masks: Sequence[Crop], logits: Sequence[Crop], **fields: Any) -> Self:
        """With each logit's box grown to hold its mask."""
        boxes = [
            own.box if own.box == mask.box else hull(own.box, mask.box) for own, mask in zip(logits, masks, strict=True)
        ]
        grown, inside = (
            [crop.in_box(box) for crop, box in zip(crops, boxes, strict=True)] for crops in (logits, masks)
        )
        plain = grown if fields["plain_logits"] is logits else fields["plain_logits"]
        fields |= {"logits": grown, "plain_logits": plain, "inside": inside}
        return cls(**fields)

    def with_masks(self, masks: Sequence[Crop], **changes: Any) -> Self:
        return self.around(masks, **{name: self[name] for name in self} | changes)

    def case(self, index: int) -> Self:
        if len(self.features) == 1:
            return self
        cut = {
            name: [replace(crop, values=crop.values[index : index + 1]) for crop in self[name]]
            for name in ("logits", "plain_logits", "inside")
        }
        return replace(super().case(index), **cut)  # type: ignore[arg-type]

    @property
    def is_softmax(self) -> bool:
        return self.exclusive and len(self.logits) > 1 and not self.by_distance

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.logits[0].size)

    @property
    def total(self) -> float:
        return float(sum(crop.values.count_nonzero() for crop in self.inside))

    @cached_property
    def masks(self) -> list[Mask]:
        """Of one case."""
        return [crop.mask for crop in self.inside]

    @property
    def labels(self) -> Tensor:
        """Bytes: a map of the classes' numbers, or a mask for each of several labels that can overlap."""
        if not self.exclusive or len(self.inside) == 1:
            return stacked(self.inside).byte()
        labels = self.inside[0].values.new_zeros(len(self.features), 1, *self.size, dtype=torch.uint8)
        for value, crop in enumerate(self.inside, start=1):
            labels[:, :, *crop.box].masked_fill_(crop.values, value)
        return labels

    @property
    def output(self) -> Tensor:
        return self.labels if self.deployed is None else self.deployed

    @property
    def uncertainty(self) -> Tensor:
        """One map. Only a network's few independent labels have one each."""
        return self.entropy_in_crops if self.entropy_of_all is None else self._greater_entropy

    @property
    def entropy_in_crops(self) -> Tensor:
        """What scores rest on, as it follows a temperature that is fitted after the logits are gone."""
        return self._entropy_and_log_odds[0] if self.is_softmax else self._binary_entropy

    @cached_property
    def _greater_entropy(self) -> Tensor:
        """Only the crops, whose logits are resampled, show the doubt between two sure voxels of a coarser grid."""
        assert self.entropy_of_all is not None
        return torch.maximum(self.entropy_of_all, self.entropy_in_crops)

    @property
    def epistemic_total(self) -> Tensor:
        """(batch, channel): the sum of the entropy that comes from the weights, for a prediction from samples."""
        assert self.mutual_information is not None
        parts = blocks(self.mutual_information, self.entropy_in_crops)
        return torch.stack([totals(torch.minimum(*part)) for part in parts]).sum(0)

    @property
    def log_odds(self) -> Sequence[Crop]:
        """log p ÷ (1 − p) of each structure, which the bounds' thresholds apply to."""
        return self._entropy_and_log_odds[1] if self.is_softmax else self.logits

    @cached_property
    def _binary_entropy(self) -> Tensor:
        if len(self.logits) == 1 or (len(self.logits) <= FEW and not self.by_distance):
            return stacked([crop.map(binary_entropy) for crop in self.logits])
        entropy = self.logits[0].values.new_zeros(len(self.features), 1, *self.size)
        for crop in self.logits:
            entropy[:, :, *crop.box].clamp_min_(binary_entropy(crop.values))
        return entropy

    @cached_property
    def _entropy_and_log_odds(self) -> tuple[Tensor, Sequence[Crop]]:
        entropy = self.logits[0].values.new_zeros(len(self.features), 1, *self.size)
        log_odds = [replace(crop, values=torch.empty_like(crop.values)) for crop in self.logits]
        for span in spans(entropy):
            softmax = Softmax([crop.block(span) for crop in self.logits])
            block = _surprise(softmax.log_background)
            for index, crop in softmax.present:
                log_probability = softmax.log_probability(crop)
                block[:, :, *crop.box] += _surprise(log_probability)
                log_odds[index].block(span).values.copy_(softmax.log_odds(crop, log_probability))
            entropy[span] = block
        return entropy, log_odds

    @property
    def probability(self) -> Tensor:
        logits = stacked(self.logits)
        if not self.exclusive:
            return logits.sigmoid()
        return F.pad(logits, (0, 0) * (logits.ndim - 2) + (1, 0)).softmax(1)

    @property
    def structure_probability(self) -> Tensor:
        return stacked([crop.map(torch.sigmoid) for crop in self.log_odds])

    @cached_property
    def sums(self) -> dict[str, Tensor]:
        """For each case and structure: the mask's ``size``, and what the probabilities add up to."""
        found = []
        for crop, mask in zip(self.log_odds, self.inside, strict=True):
            parts = torch.stack([_sums(*part) for part in blocks(crop.values, mask.values)])
            found.append(torch.cat([parts[:, :-1].sum(0), parts[:, -1:].amax(0)]))
        mass, mass_in_mask, wrong, peak = torch.cat(found, dim=2).unbind()
        size = torch.cat([totals(mask.values).to(mass.device) for mask in self.inside], dim=1)
        return {"size": size, "mass": mass, "mass_in_mask": mass_in_mask, "wrong": wrong, "peak": peak}

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        if scale == 1:
            return self
        return replace(self, logits=[crop.divided(scale) for crop in self.logits], entropy_of_all=None)

    def pruned(self, *, labelled: bool, postprocessed: bool) -> Self:
        if labelled:
            return replace(self)
        plain = self.logits if postprocessed or self.is_postprocessed or self.use_mean else self.plain_logits
        return replace(self, plain_logits=plain, mutual_information=None, logit_variance=None)

    def resampled(self, regrid: Regrid, output: Tensor | None = None, labels: Tensor | None = None) -> Self:
        """Masks are taken anew from the moved logits, as nearest neighbours would give them steps."""
        logits = plain = [crop.resampled(regrid) for crop in self.logits]
        if self.plain_logits is not self.logits:
            plain = [crop.resampled(regrid) for crop in self.plain_logits]
        if labels is None and (self.is_postprocessed or output is not None):
            labels = regrid(self.labels.cpu(), 0)
        if labels is None:
            masks = masks_of(logits if self.use_mean else plain, self.exclusive)
        else:
            masks = [Crop.of(mask, regrid.target.shape) for mask in _masks_in(labels, len(logits))]
        spreads = {name: self[name] for name in ("mutual_information", "logit_variance", "entropy_of_all")}
        moved = {name: None if maps is None else regrid(maps.cpu(), 0) for name, maps in spreads.items()}
        flags = {"deployed": output, "is_postprocessed": labels is not None}
        return self.with_masks(masks, logits=logits, plain_logits=plain, **moved, **flags)


def masks_of(logits: Sequence[Crop], exclusive: bool) -> list[Crop]:
    """Where each structure is the likeliest class, or as a label more likely than not."""
    if not exclusive or len(logits) == 1:
        return [replace(crop, values=crop.values > 0, outside=NOTHING) for crop in logits]
    first = logits[0]
    best = first.values.new_zeros(len(first.values), 1, *first.size)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for value, crop in enumerate(logits, start=1):
        labels[:, :, *crop.box].masked_fill_(crop.values > best[:, :, *crop.box], value)
        best[:, :, *crop.box].clamp_min_(crop.values)
    return [
        replace(crop, values=labels[:, :, *crop.box] == value, outside=NOTHING) for value, crop in enumerate(logits, 1)
    ]


def whole_masks(masks: Tensor) -> list[Crop]:
    return [Crop(mask, whole(masks.shape[2:]), masks.shape[2:], NOTHING) for mask in masks.split(1, dim=1)]


def binary_entropy(logits: Tensor) -> Tensor:
    return blockwise(lambda block: categorical.entropy(block, exclusive=False), logits)


def entropy_of_many(logits: Tensor, exclusive: bool) -> Tensor:
    """One map, which for independent labels is the least certain one's."""
    if not exclusive:
        return binary_entropy(logits.abs().amin(1, keepdim=True).float())
    voxels = logits.flatten(2)
    step = _CACHED_LOGITS * torch.get_num_threads() // voxels.shape[1] if logits.is_cpu else voxels.shape[2]
    parts = []
    for part in voxels.split(step, dim=2):
        below = (part - part.amax(1, keepdim=True)).float().clamp_min_(-60)
        weights = below.exp()
        total = weights.sum(1)
        parts.append(total.log() - weights.mul_(below).sum(1) / total)
    return torch.cat(parts, dim=1).view(len(logits), 1, *logits.shape[2:])


def _masks_in(labels: Tensor, structures: int) -> list[Mask]:
    """Of one case's ``labels``."""
    maps = labels[0].cpu().numpy()
    if len(maps) == structures:
        return [Mask.of(mask) for mask in maps]
    found = masks_by_value(maps[0].astype("uint8", copy=False))
    return [found.get(value, Mask.empty(maps.ndim - 1)) for value in range(1, structures + 1)]


def _surprise(log_probability: Tensor) -> Tensor:
    # Bounded, since arithmetic near underflow is slow.
    bounded = log_probability.clamp_min(-60)
    return bounded.exp().mul_(bounded).neg_().masked_fill_(bounded == -60, 0)


def _sums(log_odds: Tensor, mask: Tensor) -> Tensor:
    probability, inside = log_odds.float().sigmoid(), as_float(mask)
    summed = (probability, probability * inside, (probability - inside).abs())
    return torch.stack([*map(totals, summed), probability.flatten(2).amax(2)])
