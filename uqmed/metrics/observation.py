"""One case with its prediction."""

from collections.abc import Callable
from dataclasses import dataclass, field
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
    is_networks_own: bool = True  # no window, resampling or postprocessing lay between the network and the prediction
    _derived: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False)

    def once(self, key: str, derive: Callable[[], Tensor]) -> Tensor:
        """A map that quality, losses, metrics and the report all ask for."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    @property
    def reference(self) -> Tensor:
        if self.label is None:
            raise InputError('A batch has no labels. Pass batches as {"image": ..., "label": ...} or (image, label).')
        return self.label
