"""Running statistics of sampled logits."""

import math
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed import categorical


class SampleAverage:
    """Averages probabilities in the log domain, where confident voxels keep their order. Keeps only masks."""

    def __init__(self, exclusive: bool) -> None:
        self.exclusive = exclusive
        self._masks: list[Tensor] = []

    def add(self, logits: Tensor) -> None:
        logits = logits.float()
        if self.exclusive:
            log_probability = logits.log_softmax(1)
        else:
            log_probability = torch.stack([F.logsigmoid(logits), F.logsigmoid(-logits)])
        entropy = categorical.entropy(logits, self.exclusive)
        if self._masks:
            self._log_sum: Tensor = torch.logaddexp(self._log_sum, log_probability)
            self._entropy_sum: Tensor = self._entropy_sum + entropy
        else:
            self._log_sum, self._entropy_sum = log_probability, entropy
        self._masks.append(categorical.masks(logits, self.exclusive))

    @property
    def logits(self) -> Tensor:
        if self.exclusive:
            return self._log_sum - math.log(len(self._masks))
        return self._log_sum[0] - self._log_sum[1]

    @property
    def mutual_information(self) -> Tensor:
        return (categorical.entropy(self.logits, self.exclusive) - self._entropy_sum / len(self._masks)).clamp_min(0)

    @property
    def agreement(self) -> Tensor:
        """The mean Dice of all pairs of samples, for each case."""
        return torch.stack([categorical.dice(*pair).mean(1) for pair in combinations(self._masks, 2)]).mean(0)
