"""Whether a scan, or a batch of them, is unlike those that the model was calibrated on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, stats
from sklearn.covariance import ledoit_wolf

from uqmed.calibration.autoencoder import Encoder
from uqmed.calibration.records import Signals, case_weights, patient_means, sums_from
from uqmed.stored import Array, Record, rounded

SHIFT_LEVEL = 0.05
BATCH_LEVEL = 0.01
PATIENTS_TO_FLAG = 19  # 1 ÷ (19 + 1) is the level
OURS = "mahalanobis"


class Detectors(Record):
    """Our distance, the Mahalanobis distance of standardised features, and the BayesCap paper's three."""

    centre: Array
    spread: Array
    whitening: Array  # the lower triangle of the inverse Cholesky factor, row by row
    encoder: Encoder
    code_centre: Array

    @classmethod
    def fit(cls, signals: Signals) -> Self:
        assert signals.thumbnails is not None
        features = signals.features.astype(float)
        centre = features.mean(0)
        # A channel that never varied would otherwise turn rounding noise into distance.
        spread = np.maximum(features.std(0), 1e-4 * np.abs(features).mean() + 1e-12)
        covariance = ledoit_wolf((features - centre) / spread)[0] + 1e-3 * np.eye(len(centre))
        whitening = linalg.inv(linalg.cholesky(covariance, lower=True))[np.tril_indices(len(centre))]
        encoder = Encoder.fit(signals.thumbnails)
        code_centre = encoder.encode(signals.thumbnails).mean(0)
        return cls(centre=centre, spread=spread, whitening=whitening, encoder=encoder, code_centre=code_centre)

    def distances(self, signals: Signals) -> dict[str, np.ndarray]:
        offsets = signals.features - self.centre
        ours = {OURS: np.linalg.norm(offsets / self.spread @ self.factor.T, axis=1)}
        if signals.thumbnails is None:
            return ours
        return ours | {
            "uncertainty": signals.uncertainty,
            "features": np.linalg.norm(offsets, axis=1),
            "autoencoder": np.linalg.norm(self.encoder.encode(signals.thumbnails) - self.code_centre, axis=1),
        }

    @cached_property
    def factor(self) -> np.ndarray:
        factor = np.zeros((len(self.centre),) * 2)
        factor[np.tril_indices(len(self.centre))] = self.whitening
        return factor


@dataclass(frozen=True)
class BatchShift:
    """``far`` of a batch's ``patients`` lie beyond nearly all calibration patients; ``expected`` would by chance."""

    patients: int
    far: int
    expected: float
    p_value: float


class ShiftReference(Record):
    """The distances of the calibration cases, against which new ones are ranked."""

    patients: list[int]
    distances: dict[str, Array]

    def p_values(self, distances: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Conformal p-values in which each calibration patient weighs the same."""
        # Rounded as the stored ones are, or a case would lie beyond the calibration cases that it ties with.
        beyond = {name: sums_from(rounded(new), self.distances[name], self._weights) for name, new in distances.items()}
        return {name: ((1 + weight) / (max(self.patients) + 2)).clip(max=1) for name, weight in beyond.items()}

    @cached_property
    def _weights(self) -> np.ndarray:
        return case_weights(np.array(self.patients))

    def test_batch(self, distances: np.ndarray, patients: np.ndarray) -> BatchShift:
        """All patients of a batch are ranked against one calibration set, so the count of far ones is beta-binomial."""
        reference = np.sort(rounded(patient_means(self.distances[OURS], np.array(self.patients))))
        batch = rounded(patient_means(rounded(distances), patients))
        rank = max(int(SHIFT_LEVEL * (len(reference) + 1)), 1)
        far = int((batch > reference[-rank]).sum())
        null = stats.betabinom(len(batch), rank, len(reference) + 1 - rank)
        return BatchShift(len(batch), far, float(null.mean()), float(null.pmf(np.arange(far, len(batch) + 1)).sum()))
