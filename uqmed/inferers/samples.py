"""Running statistics of sampled logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed import categorical
from uqmed.inferers.blocks import blocks, blockwise
from uqmed.inferers.predictions import CategoricalPrediction

_REMEMBERED = 8  # the bits of a byte


class SampleAverage:
    """Averages probabilities in the log domain, where confident voxels keep their order.

    Its memory does not depend on the number of samples: of their masks it keeps the last eight, in one byte a voxel.
    """

    def __init__(self, exclusive: bool) -> None:
        self.exclusive = exclusive
        self._sizes: list[Tensor] = []
        self._pairs: list[Tensor] = []

    def add(self, logits: Tensor) -> None:
        if not self._sizes:
            self._start(logits)
        counts = [self._add_block(*block) for block in blocks(logits, self._log_mean, self._entropy_sum, self._masks)]
        size, *shared = torch.stack(counts).sum(0)
        self._pairs += [torch.stack([both, size + self._sizes[-1 - back]]) for back, both in enumerate(shared)]
        self._sizes.append(size)

    def _start(self, logits: Tensor) -> None:
        batch, channels, *size = logits.shape
        # Independent labels have the log-probabilities of their presence, and then of their absence.
        outcomes, entropies = (channels, 1) if self.exclusive else (2 * channels, channels)
        self._log_mean = logits.new_empty(batch, outcomes, *size, dtype=torch.float32)
        self._entropy_sum = logits.new_zeros(batch, entropies, *size, dtype=torch.float32)
        self._masks = logits.new_zeros(batch, channels - self.exclusive, *size, dtype=torch.uint8)

    def _add_block(self, logits: Tensor, log_mean: Tensor, entropy_sum: Tensor, earlier: Tensor) -> Tensor:
        """Gives the size of the sample's masks, and their overlaps with the earlier ones from the latest back."""
        logits, seen = logits.float(), len(self._sizes)
        log_probability = logits.log_softmax(1) if self.exclusive else F.logsigmoid(torch.cat([logits, -logits], 1))
        entropy_sum += self._entropy(log_probability)
        if seen:
            log_probability = torch.logaddexp(log_mean + math.log(seen), log_probability) - math.log(seen + 1)
        log_mean.copy_(log_probability)

        masks = categorical.masks(logits, self.exclusive)
        shared = [categorical.totals(masks & (earlier & 2**back).bool()) for back in range(min(seen, _REMEMBERED))]
        earlier.copy_(earlier * 2 | masks)
        return torch.stack([categorical.totals(masks), *shared])

    def _entropy(self, log_probability: Tensor) -> Tensor:
        terms = -log_probability.exp() * log_probability
        return terms.sum(1, keepdim=True) if self.exclusive else torch.add(*terms.chunk(2, dim=1))

    @property
    def logits(self) -> Tensor:
        """For exclusive classes this is no copy, so it changes with a further sample."""
        return self._log_mean if self.exclusive else torch.sub(*self._log_mean.chunk(2, dim=1))

    @property
    def mutual_information(self) -> Tensor:
        def of_block(log_mean: Tensor, entropy_sum: Tensor) -> Tensor:
            return (self._entropy(log_mean) - entropy_sum / len(self._sizes)).clamp_min(0)

        return blockwise(of_block, self._log_mean, self._entropy_sum)

    @property
    def overlaps(self) -> Tensor:
        """(batch, structure, pair, 2): the voxels in both masks of a pair of samples, and the sum of their sizes."""
        return torch.stack(self._pairs).permute(2, 3, 0, 1)

    def prediction(self, plain: Tensor, features: Tensor, *, use_mean: bool) -> CategoricalPrediction:
        return CategoricalPrediction(
            logits=self.logits,
            plain_logits=plain,
            exclusive=self.exclusive,
            use_mean=use_mean,
            mutual_information=self.mutual_information,
            features=features,
            **agreements(self.overlaps),
        )


def agreements(overlaps: Tensor) -> dict[str, Any]:
    """The mean Dice of all pairs of samples, by case and by structure; beyond nine, of those at most eight apart."""
    both, sizes = overlaps.unbind(3)
    scores = 2 * both / sizes  # NaN for a structure that neither sample has
    of_cases = torch.where(scores.isnan().all(1), 1.0, scores.nanmean(1)).mean(1)
    return {"agreement": of_cases, "agreements": scores.nan_to_num(1.0).mean(2)}
