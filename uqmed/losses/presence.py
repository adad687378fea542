"""Whether a slice has a structure, and where, as two questions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PresenceLoss(nn.Module):
    """``loss`` on the slices that have a structure, plus ``weight`` × the cross-entropy of whether each has it.

    One loss for both would shrink every outline towards the empty slices. The output holds the classes' logits, and
    then a map of each structure's logit of being there, as ``NoduleNet``'s does in training. Any other gets ``loss``.

    Example:
        >>> loss = PresenceLoss(DiceCELoss(softmax=True, to_onehot_y=True), classes=2)
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], classes: int, weight: float = 0.5) -> None:
        super().__init__()
        self.loss, self.classes, self.weight = loss, classes, weight

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        if output.shape[1] == self.classes:
            return self.loss(output, label)
        values = torch.arange(1, self.classes, device=label.device)[:, None]
        is_there = (label.flatten(2) == values).any(2)
        whether = output[:, self.classes :].flatten(2).amax(2)
        total = self.weight * F.binary_cross_entropy_with_logits(whether, is_there.float())
        shown = is_there.any(1)
        return total + self.loss(output[shown, : self.classes], label[shown]) if shown.any() else total
