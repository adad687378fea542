"""The compact prediction that a segmentation's logits are reduced to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed import categorical
from uqmed.categorical import as_float, totals
from uqmed.inferers.blocks import Span, blocks, blockwise, spans
from uqmed.inferers.crops import Crop, stacked
from uqmed.inferers.predictions import Categorical
from uqmed.regrid import Regrid


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentationPrediction(Categorical):
    """A label map, and for each structure a crop of its logit. The entropy and all else is derived from them once.

    Two exclusive classes are one structure, whose logit is their difference.
    """

    labels: Tensor  # bytes: a label map, or a mask for each of several labels that can overlap
    logits: Sequence[Crop]
    plain_logits: Sequence[Crop]
    is_postprocessed: bool = False  # the labels no longer follow from the logits
    deployed: Tensor | None = None  # the labels as the user's own postprocessing numbers them

    @property
    def is_softmax(self) -> bool:
        return self.exclusive and len(self.logits) > 1

    @property
    def logits_shape(self) -> torch.Size:
        """As the network would give them on this grid."""
        return torch.Size((len(self.labels), len(self.logits) + self.exclusive, *self.labels.shape[2:]))

    @property
    def output(self) -> Tensor:
        return self.labels if self.deployed is None else self.deployed

    @cached_property
    def masks(self) -> Tensor:
        return self.masks_of(self.labels)

    def masks_of(self, labels: Tensor) -> Tensor:
        structures = len(self.logits)
        return labels.bool() if labels.shape[1] == structures else categorical.to_masks(labels, structures + 1)

    def dense(self, crops: Sequence[Crop], span: Span) -> Tensor:
        """One block of all classes' logits."""
        logits = stacked([crop.block(span) for crop in crops])
        return _with_background(logits) if self.is_softmax else logits

    @property
    def uncertainty(self) -> Tensor:
        return self._entropy_and_log_odds[0]

    @property
    def log_odds(self) -> Sequence[Crop]:
        """log p ÷ (1 − p) of each structure, which the bounds' thresholds apply to."""
        return self._entropy_and_log_odds[1] if self.is_softmax else self.logits

    @cached_property
    def _entropy_and_log_odds(self) -> tuple[Tensor, Sequence[Crop]]:
        if not self.is_softmax:
            return stacked([crop.map(_binary_entropy) for crop in self.logits]), self.logits
        entropy = torch.zeros_like(self.labels[:, :1], dtype=self.logits[0].values.dtype)
        log_odds = [replace(crop, values=torch.empty_like(crop.values)) for crop in self.logits]
        for span in spans(entropy):
            parts = [(crop.block(span), odds.block(span)) for crop, odds in zip(self.logits, log_odds, strict=True)]
            # Only the structures that reach into a block take part in its softmax.
            if parts := [(crop, odds) for crop, odds in parts if crop.values.numel()]:
                logits = _with_background(stacked([crop for crop, _ in parts]))
                entropy[span] = categorical.entropy(logits, exclusive=True)
                for (_, odds), whole in zip(parts, categorical.log_odds(logits).split(1, dim=1), strict=True):
                    odds.values.copy_(whole[:, :, *odds.box])
        return entropy, log_odds

    @property
    def probability(self) -> Tensor:
        logits = stacked(self.logits)
        return _with_background(logits).softmax(1) if self.exclusive else logits.sigmoid()

    @property
    def structure_probability(self) -> Tensor:
        return stacked([crop.map(torch.sigmoid) for crop in self.log_odds])

    @cached_property
    def sums(self) -> dict[str, Tensor]:
        """For each case and structure: the mask's ``size``, and what the probabilities add up to."""
        found = []
        for crop, mask in zip(self.log_odds, self.masks.split(1, dim=1), strict=True):
            parts = torch.stack([_sums(*part) for part in blocks(crop.values, mask[:, :, *crop.box])])
            found.append(torch.cat([parts[:, :-1].sum(0), parts[:, -1:].amax(0)]))
        mass, mass_in_mask, wrong, size_in_crop, peak = torch.cat(found, dim=2).unbind()
        size = totals(self.masks)
        # The expected number of wrong voxels. Those of the mask that lie outside the crop surely are.
        wrong = wrong + (size - size_in_crop)
        return {"size": size, "mass": mass, "mass_in_mask": mass_in_mask, "wrong": wrong, "peak": peak}

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        return self if scale == 1 else replace(self, logits=[crop.map(torch.div, scale) for crop in self.logits])

    def pruned(self, *, labelled: bool, postprocessed: bool) -> Self:
        if labelled:
            return replace(self)
        plain = self.logits if postprocessed or self.is_postprocessed or self.use_mean else self.plain_logits
        return replace(self, plain_logits=plain, mutual_information=None, logit_variance=None)

    def resampled(self, regrid: Regrid, output: Tensor | None = None, labels: Tensor | None = None) -> Self:
        """Labels are taken anew from the moved logits, as nearest neighbours would give them steps."""
        logits = plain = [crop.resampled(regrid) for crop in self.logits]
        if self.plain_logits is not self.logits:
            plain = [crop.resampled(regrid) for crop in self.plain_logits]
        is_postprocessed = self.is_postprocessed or output is not None
        if labels is None:
            followed = logits if self.use_mean else plain
            labels = regrid(self.labels, 0) if is_postprocessed else labels_of(followed, self.exclusive)
        information, variance = (
            None if maps is None else regrid(maps, 0) for maps in (self.mutual_information, self.logit_variance)
        )
        moved = replace(
            self, logits=logits, plain_logits=plain, mutual_information=information, logit_variance=variance
        )
        return replace(moved, labels=labels, deployed=output, is_postprocessed=is_postprocessed)


def labels_of(logits: Sequence[Crop], exclusive: bool) -> Tensor:
    """The likeliest class, or a mask for each label."""
    if not exclusive or len(logits) == 1:
        return stacked([crop.map(lambda values: (values > 0).byte()) for crop in logits])
    first = logits[0]
    best = first.values.new_zeros(len(first.values), 1, *first.size)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for value, crop in enumerate(logits, start=1):
        labels[:, :, *crop.box].masked_fill_(crop.values > best[:, :, *crop.box], value)
        best[:, :, *crop.box].clamp_min_(crop.values)
    return labels


def _with_background(logits: Tensor) -> Tensor:
    return F.pad(logits, (0, 0) * (logits.ndim - 2) + (1, 0))


def _binary_entropy(logits: Tensor) -> Tensor:
    return blockwise(lambda block: categorical.entropy(block, exclusive=False), logits)


def _sums(log_odds: Tensor, mask: Tensor) -> Tensor:
    probability, inside = log_odds.float().sigmoid(), as_float(mask)
    summed = (probability, probability * inside, (probability - inside).abs(), inside)
    return torch.stack([*map(totals, summed), probability.flatten(2).amax(2)])
