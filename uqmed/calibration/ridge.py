"""One linear model for all structures, with shared slopes and a shrunken intercept for each."""

from itertools import product
from typing import Self

import numpy as np
from pydantic import model_validator
from scipy import linalg, optimize

from uqmed.stored import Array, Record, require_shapes

_RIDGES = (300.0, 100.0, 30.0)  # the strongest wins a tie
_INTERCEPT_RIDGE = 1.0
_FOLDS = 5


class PooledRidge(Record):
    slopes: Array
    intercepts: Array

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_shapes(self, slopes=(self.slopes.size,), intercepts=(self.intercepts.size,))
        return self

    @classmethod
    def fit(
        cls,
        table: np.ndarray,
        structures: np.ndarray,
        patients: np.ndarray,
        targets: np.ndarray,
        *,
        count: int,
        signs: np.ndarray,
        is_strong: np.ndarray,
    ) -> tuple[Self, np.ndarray]:
        """Also gives each unit's estimate by a model that did not see its patient.

        Args:
            structures: Each unit's, among ``count``.
            signs: 1 or −1 for a feature whose slope can have only that sign, else 0. A few patients then suffice.
            is_strong: Marks the features whose ridge is chosen apart from the others'.
        """
        folds = np.unique(patients, return_inverse=True)[1] % _FOLDS

        def solved(rows: np.ndarray, ridges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x, y, members = table[rows], targets[rows], np.eye(count)[structures[rows]]
            means, mean = x.mean(0), y.mean()
            shrink = 1 / (members.sum(0) + _INTERCEPT_RIDGE)
            by_structure, own = members.T @ (x - means), members.T @ (y - mean)
            gram = (x - means).T @ (x - means) - by_structure.T @ (shrink[:, None] * by_structure) + np.diag(ridges)
            factor = linalg.cholesky(gram)
            moments = (x - means).T @ (y - mean) - by_structure.T @ (shrink * own)
            aim = linalg.solve_triangular(factor, moments, trans="T")
            limits = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
            slopes = optimize.lsq_linear(factor, aim, limits, method="bvls").x
            return slopes, mean - means @ slopes + shrink * (own - by_structure @ slopes)

        def held_out(ridges: np.ndarray) -> np.ndarray:
            estimates = np.full(len(targets), targets.mean())
            for rows in (folds == fold for fold in np.unique(folds) if (folds != fold).any()):
                slopes, intercepts = solved(~rows, ridges)
                estimates[rows] = table[rows] @ slopes + intercepts[structures[rows]]
            return estimates

        choices = [
            np.where(is_strong, strong, other)
            for strong, other in product(np.divide(_RIDGES, 30)[: len(_RIDGES) if is_strong.any() else 1], _RIDGES)
        ]
        trials = [held_out(ridges) for ridges in choices]
        best = int(np.argmin([np.square(estimates - targets).mean() for estimates in trials]))
        slopes, intercepts = solved(np.ones(len(targets), bool), choices[best])
        return cls(slopes=slopes, intercepts=intercepts), trials[best]

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """Of (structure, feature)."""
        return table @ self.slopes + self.intercepts
