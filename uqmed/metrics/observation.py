"""One case with its prediction."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from uqmed.errors import InputError
from uqmed.inferers.predictions import Prediction

P = TypeVar("P", bound=Prediction)


@dataclass(frozen=True, eq=False)
class Observation(Generic[P]):
    """All tensors are batches of one, on the grid that the results are written on."""

    prediction: P
    image: Tensor
    label: Tensor | None = None
    raters: Tensor | None = None  # (1, rater, ...) label maps, where there are several
    covered: Tensor | None = None  # where the label has data, if not everywhere

    @property
    def reference(self) -> Tensor:
        if self.label is None:
            raise InputError('A batch has no labels. Pass batches as {"image": ..., "label": ...} or (image, label).')
        return self.label
