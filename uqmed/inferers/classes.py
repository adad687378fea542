"""A categorical prediction for whole images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from uqmed.inferers.predictions import CategoricalPrediction


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassPrediction(CategoricalPrediction):
    """Logits are (batch, class), and no class is a background."""

    names: Sequence[str]

    @cached_property
    def chosen(self) -> Tensor:
        """For each class, whether it is part of the answer."""
        return chosen(self.raw, self.exclusive)

    @cached_property
    def evidence(self) -> Tensor:
        """Rises with a class's probability, and keeps its digits where that has rounded off."""
        return self.logits.float().log_softmax(1) if self.exclusive else self.logits.float()

    def class_names(self, members: Tensor | None = None) -> list[list[str]]:
        """The likeliest first."""
        orders = self.logits.argsort(dim=1, descending=True, stable=True).tolist()
        cases = zip(orders, (self.chosen if members is None else members).tolist(), strict=True)
        return [[self.names[index] for index in order if has[index]] for order, has in cases]


def chosen(logits: Tensor, exclusive: bool) -> Tensor:
    if not exclusive:
        return logits > 0
    return logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)
