"""Whether a scan, or a batch of them, is unlike those that the model was calibrated on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from pydantic import PositiveFloat, model_validator
from scipy import linalg, stats
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor

from uqmed.calibration.records import case_weights, doubles, require_numbered
from uqmed.stored import Array, Record, require_shapes

SHIFT_LEVEL = 0.05
BATCH_LEVEL = 0.01
PATIENTS_TO_FLAG = 19  # 1 ÷ (19 + 1) is the level
FEATURES, APPEARANCE = "mahalanobis", "appearance"

# Distances this close count as tied. Processors round differently, and must not rank a case differently.
_TIE = 1e-3
_FOLDS = 20
FEW = 0.11  # the share of calibration patients that may be oddities: two of 19
_GROSS = 6.0  # robust deviations of a distance's logarithm


class Gaussian(Record):
    """Gives the Mahalanobis distance of standardised vectors, under a Ledoit-Wolf covariance."""

    centre: Array
    spread: Array
    whitening: Array  # the lower triangle of the inverse Cholesky factor, row by row

    @model_validator(mode="after")
    def _check(self) -> Self:
        width = self.centre.size
        require_shapes(self, centre=(width,), spread=(width,), whitening=(width * (width + 1) // 2,))
        if self.spread.min() <= 0:
            raise ValueError("spread must be positive")
        return self

    @classmethod
    def fit(cls, vectors: np.ndarray, least_spread: float, ridge: float) -> Self:
        centre, spread = vectors.mean(0, dtype=float), np.maximum(vectors.std(0, dtype=float), least_spread)
        standard = (vectors - centre) / spread
        shrinkage, sample = ledoit_wolf_shrinkage(standard), standard.T @ standard / len(standard)
        covariance = (1 - shrinkage) * sample + (shrinkage * sample.diagonal().mean() + ridge) * np.eye(len(centre))
        whitening = linalg.inv(linalg.cholesky(covariance, lower=True))[np.tril_indices(len(centre))]
        return cls(centre=centre, spread=spread, whitening=whitening)

    def distance(self, vectors: Tensor | np.ndarray) -> Tensor:
        return ((doubles(vectors) - doubles(self.centre)) @ doubles(self._matrix)).square().sum(1).sqrt()

    @cached_property
    def _matrix(self) -> np.ndarray:
        factor = np.zeros((len(self.centre),) * 2)
        factor[np.tril_indices(len(self.centre))] = self.whitening
        return (factor / self.spread).T


@dataclass(frozen=True)
class BatchShift:
    """``far`` of a batch's ``patients`` lie beyond nearly all calibration patients; ``expected`` would by chance."""

    patients: int
    far: int
    expected: float
    p_value: float
    is_harder: bool = False  # the p-value comes from lower expected qualities, and not from the far patients


class ShiftReference(Record):
    """The calibration cases, against which new ones are ranked. Format 1 has their distances alone."""

    patients: list[int]
    distances: dict[str, Array]
    expected: Array | None = None  # quality
    appearance: Gaussian | None = None
    # For each distance that the score combines, the median and the deviation of its logarithm.
    scales: dict[str, tuple[float, PositiveFloat]] = {}  # noqa: RUF012 (pydantic copies it)

    @model_validator(mode="after")
    def _check(self) -> Self:
        shape, used = (require_numbered(self.patients),), {FEATURES, *([APPEARANCE] if self.appearance else [])}
        arrays = (*self.distances.values(), *([] if self.expected is None else [self.expected]))
        if any(array.shape != shape for array in arrays) or not self.scales.keys() <= used <= self.distances.keys():
            raise ValueError("shift needs a distance from each detector for each case")
        return self

    @classmethod
    def fit(cls, distances: dict[str, Tensor], looks: np.ndarray, expected: np.ndarray, patients: np.ndarray) -> Self:
        """Appearance is learnt here, so that a new site's scans are usual. Each is judged without its own patient."""

        def learnt(cases: np.ndarray) -> Gaussian:
            return Gaussian.fit(cases if len(cases) > 1 else np.vstack([looks, looks]), 0.02, 0.05)

        found = {name: values.numpy() for name, values in distances.items()} | {APPEARANCE: np.empty(len(looks))}
        for fold in np.unique(folds := patients % _FOLDS):
            found[APPEARANCE][folds == fold] = learnt(looks[folds != fold]).distance(looks[folds == fold]).numpy()
        logs = {name: _log(doubles(found[name])).numpy() for name in (FEATURES, APPEARANCE)}
        scales = {name: (np.median(values), max(values.std(), 0.1)) for name, values in logs.items()}
        return cls(
            patients=patients.tolist(), distances=found, expected=expected, appearance=learnt(looks), scales=scales
        )

    def with_appearance(self, distances: dict[str, Tensor], looks: Tensor | np.ndarray) -> dict[str, Tensor]:
        return distances if self.appearance is None else distances | {APPEARANCE: self.appearance.distance(looks)}

    def score(self, distances: dict[str, Tensor]) -> Tensor:
        """One number for both distances, so that false alarms do not add up. The odder one weighs more."""
        parts = [((_log(distances[name]) - mid) / (2 * scale)).exp() for name, (mid, scale) in self.scales.items()]
        return torch.stack(parts).sum(0) if parts else distances[FEATURES]

    def p_value(self, values: Tensor, detector: str | None = None) -> Tensor:
        """Conformal, with each calibration patient weighing the same: of the score, or of one detector's distances."""
        reference = doubles(self._scores if detector is None else self.distances[detector])
        beyond = (reference >= (values - _TIE * values.abs())[:, None]).double() @ doubles(self._weights)
        return ((1 + beyond) / (self.patient_count + 1)).clamp(max=1)

    def is_far(self, distances: dict[str, Tensor]) -> Tensor:
        """Grossly unlike nearly all calibration cases, of which one odd one can keep any p-value above the level."""
        return torch.stack([_log(distances[name]) > fence for name, fence in self._fences.items()]).any(0)

    @cached_property
    def _fences(self) -> dict[str, float]:
        fences = {}
        for name in self.scales or [FEATURES]:
            logs = np.log(self.distances[name] + 0.1)
            scatter = max(stats.median_abs_deviation(logs, scale="normal"), 0.1)
            most = np.quantile(logs, 1 - FEW, weights=self._weights, method="inverted_cdf")
            # A second protocol that more than a few patients had is no oddity.
            fences[name] = float(max(np.median(logs) + _GROSS * scatter, most + 2 * scatter))
        return fences

    @property
    def patient_count(self) -> int:
        return max(self.patients) + 1

    @cached_property
    def _scores(self) -> np.ndarray:
        return self.score({name: doubles(values) for name, values in self.distances.items()}).numpy()

    @cached_property
    def _weights(self) -> np.ndarray:
        return case_weights(np.array(self.patients))

    def one_for_each_patient(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The scores and the expected qualities of one case of each calibration patient."""
        chosen = _one_each(np.array(self.patients))
        return self._scores[chosen], None if self.expected is None else self.expected[chosen]

    def test_batch(self, scores: np.ndarray, expected: np.ndarray, patients: np.ndarray) -> BatchShift:
        """Whether too many patients are far, or their expected quality is lower.

        One case stands for each patient, as a mean over more cases varies less. All are ranked against one calibration
        set, so the count of far ones is beta-binomial.
        """
        known, new = _one_each(np.array(self.patients)), _one_each(patients)
        rank = max(int(SHIFT_LEVEL * (len(known) + 1)), 1)
        far = int((scores[new] * (1 - _TIE) > np.sort(self._scores[known])[-rank]).sum())
        null = stats.betabinom(len(new), rank, len(known) + 1 - rank)
        p_values = [float(null.pmf(np.arange(far, len(new) + 1)).sum())]
        if self.expected is not None:
            qualities = expected[new] + _TIE * np.abs(expected[new]), self.expected[known]
            p_values.append(float(stats.mannwhitneyu(*qualities, alternative="less").pvalue))
        p_value = min(len(p_values) * min(p_values), 1.0)
        return BatchShift(len(new), far, float(null.mean()), p_value, is_harder=min(p_values) < p_values[0])


def is_shifted(p_values: Tensor | np.ndarray | float) -> Tensor:
    """Also at the level itself, to whichever side a sum of weights has rounded."""
    return doubles(p_values) <= SHIFT_LEVEL + 1e-7


def _log(distances: Tensor) -> Tensor:
    return (distances + 0.1).log()


def _one_each(patients: np.ndarray) -> np.ndarray:
    order = np.random.default_rng(0).permutation(len(patients))
    return order[np.unique(patients[order], return_index=True)[1]]
