"""Whether a case's modalities show the same anatomy in the same place.

On a template's grid, another patient's file fits as well as the right one, and by itself it is an ordinary image.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from scipy import stats
from torch import Tensor

from uqmed.calibration.records import doubles
from uqmed.calibration.shift import PATIENTS_TO_FLAG
from uqmed.calibration.thumbnails import standardised, thinned
from uqmed.errors import listed
from uqmed.stored import Array, Record, require_shapes

# Cases are compared by the logarithm of what their agreement lacks of this, as equal channels would lack nothing of 1.
_PERFECT = 1.05
_ODD = 3.5  # robust deviations
_LEAST_FACTOR = 1.5
_NEVER = -2.0  # below any agreement


def agreement(images: Tensor) -> Tensor:
    """(batch, channel - 1): 1 where each further channel's edges run as the first's do, and 0 by chance.

    It is the squared cosine between their gradients, so it does not matter which side of an edge is the brighter.
    """
    axes = [axis for axis in range(2, images.ndim) if images.shape[axis] > 2]
    if images.shape[1] < 2 or len(axes) < 2:
        return images.new_zeros(len(images), 0, dtype=torch.float32)
    small, every, found = thinned(images), tuple(range(2, images.ndim)), []
    first, first_length = _gradient(small[:, :1], axes)
    for channel in range(1, images.shape[1]):  # one at a time, to spare memory
        other, length = _gradient(small[:, channel : channel + 1], axes)
        strength = first_length * length + 1e-12
        found.append(((first * other).sum(0).square() / strength).sum(every) / strength.sum(every))
    return (len(axes) * torch.cat(found, dim=1) - 1) / (len(axes) - 1)


def _gradient(maps: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Its components and its length, at the corners between the voxels."""
    slopes = [standardised(maps.float(), tuple(range(2, maps.ndim)))] * len(axes)
    for axis in axes:
        pairs = ([slope.narrow(axis, start, slope.shape[axis] - 1) for start in (0, 1)] for slope in slopes)
        slopes = [b - a if along == axis else b + a for along, (a, b) in zip(axes, pairs, strict=True)]
    return (gradient := torch.stack(slopes)), gradient.square().sum(0).sqrt()


class Modalities(Record):
    """For each channel after the first, the agreement below which a case is objected to."""

    limits: Array

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_shapes(self, limits=(self.limits.size,))
        return self

    @classmethod
    def fit(cls, cases: Sequence[np.ndarray], patients: np.ndarray) -> Self | None:
        """On the commonest number of channels. None where they agree too loosely for a wrong one to show."""
        counts = np.array([len(case) for case in cases])
        is_used = counts == np.bincount(counts).argmax()
        if len(set(patients[is_used])) < PATIENTS_TO_FLAG:
            return None
        logs = np.log(_PERFECT - np.stack(list(compress(cases, is_used))))
        reach = np.maximum(_ODD * stats.median_abs_deviation(logs, scale="normal"), np.log(_LEAST_FACTOR))
        limits = _PERFECT - np.exp(np.median(logs, 0) + reach)
        return cls(limits=np.where(limits > 0, limits, _NEVER)) if (limits > 0).any() else None

    def is_mismatched(self, found: Tensor | np.ndarray) -> Tensor:
        return doubles(found) < doubles(self.limits)

    def objection(self, found: np.ndarray) -> str:
        """To one case, unless it has another number of channels."""
        if found.shape != self.limits.shape or not (is_odd := self.is_mismatched(found)).any():
            return ""
        return (
            f"The edges in channel {listed(np.flatnonzero(is_odd) + 2)} fit those in channel 1 far worse than usual. "
            "Check that the images are of one patient, and aligned."
        )
