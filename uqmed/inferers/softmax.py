"""A softmax over crops, whose cost grows with their voxels and not with classes × the whole map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed.inferers.crops import ABSENT, Crop


class Softmax:
    """Of the background, whose logit is 0, and of each structure within its crop.

    The likeliest class and the others are added up apart, since 1 − p loses its digits for that one.
    """

    def __init__(self, logits: Sequence[Crop]) -> None:
        first = logits[0]
        self.present = [(index, crop) for index, crop in enumerate(logits) if crop.values.numel()]
        self._best = first.values.new_zeros(len(first.values), 1, *first.size, dtype=torch.float32)
        self._rest = torch.full_like(self._best, ABSENT)
        for _, crop in self.present:
            best, rest = self._best[:, :, *crop.box], self._rest[:, :, *crop.box]
            rest.copy_(torch.logaddexp(rest, torch.minimum(best, crop.values)))
            best.copy_(torch.maximum(best, crop.values))
        self.log_confidence = -F.softplus(self._rest - self._best)

    @property
    def log_background(self) -> Tensor:
        return self.log_confidence - self._best

    def log_probability(self, crop: Crop) -> Tensor:
        return crop.values - self._best[:, :, *crop.box] + self.log_confidence[:, :, *crop.box]

    def is_likeliest(self, crop: Crop) -> Tensor:
        return crop.values == self._best[:, :, *crop.box]

    def log_odds(self, crop: Crop, log_probability: Tensor) -> Tensor:
        # Bounded below, since arithmetic near underflow is slow.
        of_others = log_probability - log_probability.clamp(-30.0, -math.log(2)).exp_().neg_().log1p_()
        return torch.where(self.is_likeliest(crop), crop.values - self._rest[:, :, *crop.box], of_others)
