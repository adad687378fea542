"""Any loss of a segmentation, on the voxels that were annotated."""

from collections.abc import Callable

from torch import Tensor, nn

from uqmed.categorical import without_ignored


class AnnotatedLoss(nn.Module):
    """MONAI's losses know no ``ignore``. Several channels are taken as exclusive classes.

    Example:
        >>> loss = AnnotatedLoss(DiceCELoss(softmax=True, to_onehot_y=True))
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        return self.loss(*without_ignored(logits, label, exclusive=logits.shape[1] > 1))
