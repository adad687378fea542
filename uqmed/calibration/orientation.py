"""Whether an image is flipped or turned, compared with those that the model was calibrated on.

A wrong header changes no statistic that the check for shift pools over an image, and a network errs confidently on it.
"""

from collections.abc import Sequence
from functools import cache
from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import model_validator
from scipy import stats
from torch import Tensor

from uqmed.calibration.records import case_weights, doubles
from uqmed.calibration.shift import FEW, PATIENTS_TO_FLAG
from uqmed.calibration.thumbnails import SIDES, standardised, thinned, thumbnails
from uqmed.stored import Array, Record, require_shapes

_CELLS = {2: 24, 3: 12}  # a side of a layout, by its dimensions
_FRAMES = 2
_FOLDS = 20
_CLEAR = 2.0  # standard deviations, by which a turn must worsen the calibration images' fit to be looked for
_ODD = {2: 4.0, 3: 5.0}  # and by which a new image must differ from them; a volume has more turns to fit by chance
_LEAST_GAIN = 0.8  # a turn must also shrink the distance to this share
_SIMPLER = 1.5  # the gain for which a further change is named, as a head fits alike with its sides exchanged


class Turn(NamedTuple):
    """The axes in a new order, and whether each is then reversed."""

    order: tuple[int, ...]
    flips: tuple[bool, ...]

    def of(self, maps: Tensor) -> Tensor:
        """Of (batch, channel, ...) maps."""
        moved = maps.permute(0, 1, *(axis + 2 for axis in self.order))
        return moved.flip([axis + 2 for axis, flip in enumerate(self.flips) if flip]) if any(self.flips) else moved

    @property
    def exchanged(self) -> list[int]:
        return [axis for axis, source in enumerate(self.order) if axis != source]

    def words(self, axes: Sequence[str]) -> str:
        """``axes`` names the direction of each, where that is known."""
        if not axes or len(self.exchanged) > 2:
            return "flipped or turned"
        if self.exchanged:
            return f"turned, with its {' and '.join(axes[axis] for axis in self.exchanged)} axes exchanged"
        flipped = [name for name, flip in zip(axes, self.flips, strict=True) if flip]
        return f"flipped along its {' and its '.join(flipped)} axis"


@cache
def turns(dims: int) -> list[Turn]:
    """All that change an image: 7 in a plane, and 47 in space."""
    return [Turn(*turn) for turn in product(permutations(range(dims)), product((False, True), repeat=dims))][1:]


def layouts(images: Tensor) -> Tensor:
    """(batch, frame, ...): where each image's first channel is bright, in coarse cells, without the axes of length 1.

    The first frame is the field of view. The second follows the body, wherever that lies and however large it is.
    What is neither a picture nor a volume has no cells.
    """
    dims = sum(length > 1 for length in images.shape[2:])
    if dims not in _CELLS:
        return images.new_zeros(len(images), 0)
    axes, side, cells = tuple(range(2, 2 + dims)), SIDES[dims], _CELLS[dims]
    grey = standardised(thumbnails(thinned(images[:, :1]), side), axes)
    body = (2 * grey).clamp(1e-6, 1.0)  # what is brighter than the mean
    places, centres = (grey.new_tensor((2 * np.arange(count) + 1) / count - 1) for count in (side, cells))
    found = grey.expand(-1, _FRAMES, *grey.shape[2:])
    for axis in axes:
        profile = body.sum([other for other in axes if other != axis])
        profile = profile / profile.sum(2, keepdim=True)
        offsets = places - (profile * places).sum(2, keepdim=True)
        reach = 2 * (profile * offsets.square()).sum(2, keepdim=True).sqrt() + 1 / side
        in_frames = torch.cat([places.expand_as(offsets), offsets / reach], dim=1)
        weights = (-((in_frames[..., None] - centres) * cells).square() / 2).softmax(2)
        found = (found.flatten(3).transpose(2, 3) @ weights).unflatten(2, found.shape[3:])
    return standardised(found, axes)


class Orientation(Record):
    """The calibration images' mean layout, to which an image that lies as they do is nearer than any turn of it."""

    centre: Array  # (frame, ...)
    weight: Array  # of each cell, low where patients differ
    limits: Array  # (turn, frame): the turned image's distance ÷ its own, below which it is objected to; 0 for never

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dims not in _CELLS:
            raise ValueError("centre must be the layout of a picture or a volume")
        shape = (_FRAMES, *[_CELLS[self.dims]] * self.dims)
        require_shapes(self, centre=shape, weight=shape, limits=(len(turns(self.dims)), _FRAMES))
        return self

    @property
    def dims(self) -> int:
        return self.centre.ndim - 1

    @classmethod
    def fit(cls, cases: Sequence[np.ndarray], patients: np.ndarray) -> Self | None:
        """On the commonest kind of layout. None where images have no usual orientation, as pictures of skin."""
        kinds = np.array([case.ndim - 1 for case in cases], dtype=int)
        dims = max(_CELLS, key=lambda kind: np.sum(kinds == kind))
        known, patients = np.unique(patients[kinds == dims], return_inverse=True)
        if len(known) < PATIENTS_TO_FLAG:
            return None
        found = np.stack([case for case in cases if case.ndim - 1 == dims])
        logs = _held_out_logs(found, patients)
        # A wrong header or two among them would pass for the usual scatter, and hide all later ones.
        robust = _limits(np.median(logs, 0), stats.median_abs_deviation(logs, scale="normal"), _ODD[dims])
        is_wrong = _is_beyond(doubles(logs).exp(), robust).numpy()
        if 0 < np.average(is_wrong, weights=case_weights(patients)) <= FEW:
            found, patients = found[~is_wrong], patients[~is_wrong]
            logs = _held_out_logs(found, patients)
        mean, variance = _moments(logs, weights := case_weights(patients))
        limits = _limits(mean, variance**0.5, _ODD[dims])
        centre, weight = (values.round(3) for values in _template(found, weights))
        return cls(centre=centre, weight=weight, limits=limits) if limits.any() else None

    def is_turned(self, found: Tensor | np.ndarray) -> Tensor:
        return _is_beyond(_ratios(found, self.centre, self.weight), self.limits)

    def objection(self, found: np.ndarray, axes: Sequence[str] = ()) -> str:
        """To one case, with the turn that fits best. A picture cannot be compared with volumes."""
        if found.shape != self.centre.shape or not self.is_turned(found[None]):
            return ""
        changes = np.array([sum(turn.flips) + len(turn.exchanged) for turn in turns(self.dims)])
        misfits = _ratios(found[None], self.centre, self.weight)[0].prod(1).numpy() * _SIMPLER**changes
        words = turns(self.dims)[misfits.argmin()].words(axes)
        return f"Compared with the calibration data, the image seems {words}. Check its orientation."


def _held_out_logs(found: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """The logarithms of each case's ratios, against a template without its own patient."""
    logs, weights = np.empty((len(found), len(turns(found.ndim - 2)), _FRAMES)), case_weights(patients)
    for fold in np.unique(folds := patients % _FOLDS):
        others = folds != fold
        logs[~others] = _ratios(found[~others], *_template(found[others], weights[others])).log().numpy()
    return logs


def _limits(usual: np.ndarray, scatter: np.ndarray, odd: float) -> np.ndarray:
    """From the centre and the deviation of those logarithms."""
    return np.exp(usual - odd * scatter).clip(max=_LEAST_GAIN) * (usual > _CLEAR * scatter + 0.01)


def _is_beyond(ratios: Tensor, limits: np.ndarray) -> Tensor:
    """For some turn, in one frame, while the other does not outweigh it."""
    return ((ratios < doubles(limits)).any(2) & (ratios.prod(2) < _LEAST_GAIN)).any(1)


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.average(values, 0, weights)
    return mean, np.average((values - mean) ** 2, 0, weights) * weights.sum() / (weights.sum() - 1)


def _template(found: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre, variance = _moments(found, weights)
    usual = variance.mean(tuple(range(1, variance.ndim)), keepdims=True) + 1e-4
    return centre, usual / (variance + 0.1 * usual)


def _ratios(found: Tensor | np.ndarray, centre: np.ndarray, weight: np.ndarray) -> Tensor:
    """(case, turn, frame): each turned layout's squared distance from the template, ÷ that of the layout as it is."""
    as_it_is, mean, weights = doubles(found), doubles(centre), doubles(weight)

    def distance(layout: Tensor) -> Tensor:
        return ((layout - mean).square() * weights).flatten(2).mean(2) + 1e-4

    turned = torch.stack([distance(turn.of(as_it_is)) for turn in turns(centre.ndim - 1)], dim=1)
    return turned / distance(as_it_is)[:, None]
