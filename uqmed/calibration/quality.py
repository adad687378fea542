"""A case's expected quality, from scores that need no label."""

from collections.abc import Mapping
from itertools import product
from typing import Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, model_validator
from scipy import linalg
from sklearn.model_selection import GroupKFold
from torch import Tensor

from uqmed.calibration.records import doubles, patient_means
from uqmed.errors import InputError
from uqmed.stored import Array, Record, require_shapes

_MAX_CASES = 1500
_RIDGES = (0.3, 1.0, 3.0, 10.0, 30.0)
_CURVATURES = (0.0, 0.1, 0.5)
# A score far outside the validation range must not be extrapolated without end.
REACH = 5.0
# A task whose answers are right or wrong gives, under this name, the chance that its probabilities claim.
CONFIDENCE = "confidence"
# Scores whose names start so are used only if they help, as few patients cannot afford many.
OPTIONAL = "shape_"
# The error that a regression method itself expects. A few dozen patients seldom teach a better estimate.
LOG_VARIANCE = "log_variance"


class QualityModel(Record):
    """Kernel ridge regression on standardised scores, with a linear kernel plus a Gaussian one.

    Cross-validation by patient chooses the ridge and the Gaussian's width, so few patients give a plain line.
    Where the scores hold a ``CONFIDENCE``, the regression only corrects that, and only if this clearly helps.
    Where they hold a ``LOG_VARIANCE``, the others likewise join it only if they clearly help.
    """

    names: list[str]
    centre: Array
    spread: Array
    cases: Array
    weights: Array
    curvature: NonNegativeFloat
    mean: float
    low: float
    high: float

    @model_validator(mode="after")
    def _check(self) -> Self:
        scores, cases = len(self.names), self.weights.size
        require_shapes(self, centre=(scores,), spread=(scores,), cases=(cases, scores), weights=(cases,))
        if self.spread.min() <= 0 or self.low > self.high:
            raise ValueError("spread must be positive, and low at most high")
        return self

    @classmethod
    def fit(
        cls, scores: Mapping[str, np.ndarray], quality: np.ndarray, patients: np.ndarray, limits: tuple[float, float]
    ) -> tuple[Self, np.ndarray]:
        """Also gives each case's estimate by a model that did not see its patient."""
        needed = {name: values for name, values in scores.items() if not name.startswith(OPTIONAL)}
        choices = [needed, scores] if len(needed) < len(scores) else [scores]
        fits = [cls._fit(chosen, quality, patients, limits) for chosen in choices]
        best = min(fits, key=lambda fit: np.square(fit[1] - quality).mean())
        if LOG_VARIANCE not in scores:
            return best
        alone = cls._fit({LOG_VARIANCE: scores[LOG_VARIANCE]}, quality, patients, limits)
        return best if _clearly_better(best[1] - quality, alone[1] - quality, patients) else alone

    @classmethod
    def _fit(
        cls, scores: Mapping[str, np.ndarray], quality: np.ndarray, patients: np.ndarray, limits: tuple[float, float]
    ) -> tuple[Self, np.ndarray]:
        table = np.column_stack(list(scores.values()))
        centre, spread = table.mean(0), np.where(table.std(0) > 1e-6 * np.abs(table).max(0), table.std(0), 1.0)
        prior = scores.get(CONFIDENCE, np.zeros(len(table)))
        cases, rest = ((table - centre) / spread).clip(-REACH, REACH), quality - prior
        folds = list(GroupKFold(min(5, len(set(patients)))).split(cases, groups=patients))

        def held_out(curvature: float, ridge: float) -> np.ndarray:
            estimates = np.empty(len(cases))
            for known, unknown in folds:
                known = _thinned(known)
                offset = rest[known].mean()
                weights = _solve(cases[known], rest[known] - offset, curvature, ridge)
                estimates[unknown] = offset + _kernel(cases[unknown], cases[known], curvature).numpy() @ weights
            return (prior + estimates).clip(*limits)

        trials = {setting: held_out(*setting) for setting in product(_CURVATURES, _RIDGES)}
        curvature, ridge = min(trials, key=lambda setting: np.square(trials[setting] - quality).mean())
        kept, estimates = _thinned(np.arange(len(cases))), trials[curvature, ridge]
        if CONFIDENCE in scores and not _clearly_better(estimates - quality, prior - quality, patients):
            kept, rest, estimates = kept[:1], np.zeros_like(rest), prior
        mean = float(rest.mean())
        model = cls(
            names=list(scores),
            centre=centre,
            spread=spread,
            cases=cases[kept],
            weights=_solve(cases[kept], rest[kept] - mean, curvature, ridge),
            curvature=curvature,
            mean=mean,
            low=limits[0],
            high=limits[1],
        )
        return model, estimates

    @property
    def is_chance(self) -> bool:
        """Whether a case is either right or wrong, so that its expected quality is the chance of being right."""
        return CONFIDENCE in self.names

    def expect(self, scores: Mapping[str, Tensor | np.ndarray]) -> Tensor:
        if unknown := [name for name in self.names if name not in scores]:
            raise InputError(f"The calibration needs the score {unknown[0]!r}, which the model lacks. Calibrate again.")
        table = torch.stack([doubles(scores[name]) for name in self.names], dim=1)
        cases = ((table - doubles(self.centre)) / doubles(self.spread)).clamp(-REACH, REACH)
        fitted = self.mean + _kernel(cases, self.cases, self.curvature) @ doubles(self.weights)
        return (doubles(scores.get(CONFIDENCE, 0.0)) + fitted).clamp(self.low, self.high)


def _clearly_better(errors: np.ndarray, others: np.ndarray, patients: np.ndarray) -> bool:
    """By two standard errors of the patients' gain in squared error."""
    gains = patient_means(np.square(others) - np.square(errors), patients)
    return bool(gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)))


def _thinned(indices: np.ndarray) -> np.ndarray:
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _MAX_CASES)).round().astype(int)]


def _kernel(cases: Tensor | np.ndarray, others: np.ndarray, curvature: float) -> Tensor:
    first, second = doubles(cases), doubles(others)
    products = first @ second.T
    if not curvature:
        return products / first.shape[1]
    squared_distances = first.square().sum(1)[:, None] + second.square().sum(1) - 2 * products
    return products / first.shape[1] + (-curvature * squared_distances).exp()


def _solve(cases: np.ndarray, targets: np.ndarray, curvature: float, ridge: float) -> np.ndarray:
    return linalg.solve(_kernel(cases, cases, curvature).numpy() + ridge * np.eye(len(cases)), targets, assume_a="pos")
