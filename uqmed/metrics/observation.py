"""One case with its prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from uqmed.errors import InputError
from uqmed.inferers.predictions import Prediction
from uqmed.structures import Annotation

P = TypeVar("P", bound=Prediction)
T = TypeVar("T")

_NO_LABEL = 'A batch has no labels. Pass batches as {"image": ..., "label": ...} or (image, label).'


@dataclass(frozen=True, eq=False)
class Observation(Generic[P]):
    """All tensors are batches of one, on the grid that the results are written on."""

    prediction: P
    image: Tensor
    label: Tensor | Annotation | None = None
    covered: Tensor | None = None  # where a label image has data, if not everywhere
    is_networks_own: bool = True  # no window, resampling or postprocessing lay between the network and the prediction
    affines: Sequence[np.ndarray | None] = (None,)  # of each case, to RAS millimetres
    has_image: bool = True  # else ``image`` is only for show
    unlisted: Sequence[int] = ()  # the structures that a stored prediction has no entry for
    _derived: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def once(self, key: str, derive: Callable[[], T]) -> T:
        """What quality, losses, metrics and the report all ask for."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    @property
    def reference(self) -> Tensor:
        if not isinstance(self.label, Tensor):
            raise InputError(_NO_LABEL)
        return self.label

    @property
    def annotation(self) -> Annotation:
        if not isinstance(self.label, Annotation):
            raise InputError(_NO_LABEL)
        return self.label
