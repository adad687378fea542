"""What is fitted on the training and validation patients, and never on those who set the thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import model_validator
from torch import Tensor

from uqmed.calibration.examination import Examination
from uqmed.calibration.quality import QualityModel
from uqmed.calibration.records import CaseRecord, Signals, doubles, patient_numbers, require_numbered, signals_of
from uqmed.calibration.shift import FEATURES, Gaussian
from uqmed.calibration.structure_model import OF_CASE, StructureModel, dice_logit
from uqmed.calibration.units import Units
from uqmed.stored import Array, Record, require_shapes

FEWEST_TO_ESTIMATE = 3


class Estimates(Record):
    quality: QualityModel
    features: Gaussian
    # The validation cases, from which triage takes the thresholds that it tries.
    held_out: Array
    true_quality: Array
    patients: list[int]
    structures: StructureModel | None = None  # of a segmentation; format 1 has none

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_shapes(self, held_out=(require_numbered(self.patients),), true_quality=(len(self.patients),))
        return self

    @classmethod
    def fit(
        cls, validation: Sequence[CaseRecord], training: Sequence[CaseRecord], quality_range: tuple[float, float]
    ) -> Self:
        patients, quality = patient_numbers(validation), np.array([record.quality for record in validation])
        model, held_out = QualityModel.fit(signals_of(validation).scores, quality, patients, quality_range)
        seen = signals_of(max(training, validation, key=len)).features
        # A channel that never varied would otherwise turn rounding noise into distance.
        features = Gaussian.fit(seen, 1e-3 * float(np.abs(seen).mean()) + 1e-12, 1e-3)
        cases = {"held_out": held_out, "true_quality": quality, "patients": patients.tolist()}
        return cls(quality=model, features=features, **cases, structures=_fit_structures(validation, held_out))

    def distances(self, signals: Signals) -> dict[str, Tensor]:
        """Ours, and two of the BayesCap paper's detectors, which decide nothing."""
        return {
            FEATURES: self.features.distance(signals.features),
            "uncertainty": doubles(signals.uncertainty),
            "features": doubles(signals.features - self.features.centre).norm(dim=1),
        }


def expected_quality(estimates: Estimates, signals: Signals, examined: Sequence[Examination]) -> np.ndarray:
    """Of each case. That of several structures is the mean of theirs."""
    if examined and len(examined[0].structures) > 1 and estimates.structures:
        return np.array([case.mean_expected for case in examined])
    return estimates.quality.expect(signals.scores).numpy()


def with_case_estimate(units: Units, expected: float) -> Units:
    """A case of one structure and that structure have the same expected Dice."""
    if len(units.shapes) > 1:
        return units
    return replace(units, evidence=units.evidence | {OF_CASE: dice_logit(np.array([expected]))})


def _fit_structures(records: Sequence[CaseRecord], expected: np.ndarray) -> StructureModel | None:
    """On the cases of the commonest kind, as sizes in millimetres and in pixels, or in 2D and 3D, do not compare."""
    kinds = [(one.examination.units.is_metric, one.spatial_dims) for one in records if one.examination]
    if not kinds:
        return None
    commonest = max(set(kinds), key=lambda kind: (kinds.count(kind), kind))
    kept = [(one, own) for one, own, kind in zip(records, expected, kinds, strict=True) if kind == commonest]
    units = [with_case_estimate(one.examination.units, own) for one, own in kept if one.examination]
    assert records[0].examination is not None
    return StructureModel.fit(units, patient_numbers([one for one, _ in kept]), records[0].examination.structures)
