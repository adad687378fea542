"""All that calibration finds, as it is stored in ``calibration.json``."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator

from uqmed.calibration.autoencoder import thumbnails
from uqmed.calibration.guarantees import Guarantee
from uqmed.calibration.quality import QualityModel
from uqmed.calibration.records import CaseRecord, patient_losses, patient_numbers, signals_of
from uqmed.calibration.shift import OURS, PATIENTS_TO_FLAG, Detectors, ShiftReference
from uqmed.calibration.triage import Outcomes, Triage, TriageRule
from uqmed.stored import LARGEST, Array, Record, StoredFile, require_shapes

FEWEST_TO_ESTIMATE = 3
_ALPHAS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_DETECTORS = (OURS, "uncertainty", "features", "autoencoder")
_FACTORS = ("interval", "volume")  # the bounds whose threshold multiplies a width


class Estimates(Record):
    """What is fitted on the training and validation patients, and never on those who set the thresholds."""

    quality: QualityModel
    detectors: Detectors
    # The validation cases, from which triage takes its default failure and its first threshold.
    held_out: Array
    true_quality: Array
    patients: list[int]

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_shapes(self, held_out=(_case_count(self.patients),), true_quality=(len(self.patients),))
        detectors, width = self.detectors, self.detectors.centre.size
        try:
            code = detectors.encoder.model_copy().encode(thumbnails(torch.zeros(1, 1, 2, 2, dtype=torch.float32)))[0]
        except RuntimeError:
            raise ValueError("the encoder's weights do not fit it") from None
        triangle = width * (width + 1) // 2
        require_shapes(detectors, centre=(width,), spread=(width,), whitening=(triangle,), code_centre=code.shape)
        if detectors.spread.min() <= 0:
            raise ValueError("the detectors' spread must be positive")
        return self

    @classmethod
    def fit(
        cls, validation: Sequence[CaseRecord], training: Sequence[CaseRecord], quality_range: tuple[float, float]
    ) -> Self:
        patients, quality = patient_numbers(validation), np.array([record.quality for record in validation])
        model, held_out = QualityModel.fit(signals_of(validation).scores, quality, patients, quality_range)
        detectors = Detectors.fit(signals_of(max(training, validation, key=len)))
        return cls(
            quality=model, detectors=detectors, held_out=held_out, true_quality=quality, patients=patients.tolist()
        )


class Bound(Record):
    threshold: float = Field(ge=-LARGEST, le=LARGEST)
    patients: PositiveInt
    left_out_loss: float | None  # the mean loss of calibration patients, each left out in turn
    by_alpha: list[tuple[float, float]] = []  # noqa: RUF012 (the thresholds of other alphas, for the coverage plot)


class Thresholds(Record):
    """What the calibration patients set."""

    guarantee: Guarantee
    patients: PositiveInt
    cases: PositiveInt
    spatial_dims: list[int] = Field(min_length=1)
    bounds: dict[str, Bound]
    site_bounds: dict[str, dict[str, Bound]]
    shift: ShiftReference | None
    triage: Triage | None
    warnings: list[str]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for bounds in (self.bounds, *self.site_bounds.values()):
            if any(name.startswith(_FACTORS) and bound.threshold < 0 for name, bound in bounds.items()):
                raise ValueError("a negative threshold would put a lower bound above its upper bound")
        if self.shift is not None:
            shape, distances = (_case_count(self.shift.patients),), self.shift.distances
            if not set(_DETECTORS) <= distances.keys() or any(found.shape != shape for found in distances.values()):
                raise ValueError("shift needs a distance from each detector for each case")
        return self

    @classmethod
    def fit(
        cls,
        records: Sequence[CaseRecord],
        grids: Mapping[str, np.ndarray],
        estimates: Estimates | None,
        guarantee: Guarantee,
        rule: TriageRule,
    ) -> Self:
        """``grids`` holds, for each bound, the thresholds that the records' losses belong to."""
        patients, warnings = patient_numbers(records), list[str]()
        sites = sorted({record.site for record in records if record.site}) if guarantee.per_site else []
        if guarantee.per_site and not sites:
            warnings.append("Calibration per site was asked for, but no calibration case names a site.")
        bounds = _fit_bounds(records, grids, guarantee, warnings, "")
        site_bounds = {
            site: _fit_bounds([r for r in records if r.site == site], grids, guarantee, warnings, f" at site {site}")
            for site in sites
        }
        shift = triage = None
        if estimates is None:
            warnings.append(
                f"With fewer than {FEWEST_TO_ESTIMATE} validation patients there is no expected quality and no "
                "warning of shift, so every case goes to review."
            )
        else:
            signals = signals_of(records)
            shift = ShiftReference(patients=patients.tolist(), distances=estimates.detectors.distances(signals))
            triage = Triage.fit(
                rule,
                Outcomes(estimates.held_out, estimates.true_quality, np.array(estimates.patients)),
                Outcomes(estimates.quality.expect(signals.scores), np.array([r.quality for r in records]), patients),
                right_or_wrong=estimates.quality.is_chance,
            )
            if triage.right_or_wrong and rule.failure_threshold is not None:
                warnings.append("failure_threshold has no effect, as a failure is a wrong answer.")
            if patients.max() + 1 < PATIENTS_TO_FLAG:
                warnings.append(
                    f"No case can be flagged for shift: that needs {PATIENTS_TO_FLAG} calibration patients, "
                    f"and there are {patients.max() + 1}."
                )
        return cls(
            guarantee=guarantee,
            patients=patients.max() + 1,
            cases=len(records),
            spatial_dims=sorted({record.spatial_dims for record in records}),
            bounds=bounds,
            site_bounds=site_bounds,
            shift=shift,
            triage=triage,
            warnings=warnings,
        )

    def for_site(self, site: str | None) -> dict[str, float]:
        """A named site gets its own thresholds or none, as the pooled guarantee need not hold within it."""
        bounds = self.site_bounds.get(site, {}) if site and self.site_bounds else self.bounds
        return {name: bound.threshold for name, bound in bounds.items()}


class Calibration(StoredFile):
    weights: str = ""  # a digest of the weights that this belongs to
    scales: dict[str, Annotated[float, Field(gt=0, le=LARGEST)]] = {}  # noqa: RUF012 (pydantic copies it)
    estimates: Estimates | None = None
    thresholds: Thresholds | None = None


def _case_count(patients: list[int]) -> int:
    """Shift p-values take the highest number for the count of patients."""
    if not patients or set(patients) != set(range(len(set(patients)))):
        raise ValueError("patients must be numbered 0, 1, 2, …")
    return len(patients)


def _fit_bounds(
    records: Sequence[CaseRecord],
    grids: Mapping[str, np.ndarray],
    guarantee: Guarantee,
    warnings: list[str],
    where: str,
) -> dict[str, Bound]:
    bounds, losses, needed = {}, patient_losses(records), guarantee.patients_needed
    for name, grid in grids.items():
        count = len(losses.get(name, ()))
        if count < needed:
            warnings.append(
                f"The bound '{name}'{where} is left out: at alpha {guarantee.alpha:g} it needs at least {needed} "
                f"calibration patients (about {2 * needed + 2} to be tight), and there are {count}."
            )
        elif (index := guarantee.first_safe(losses[name])) is None:
            warnings.append(
                f"The bound '{name}'{where} is left out: on these {count} calibration patients, no threshold keeps "
                f"the loss to alpha {guarantee.alpha:g}. Raise alpha or add patients."
            )
        else:
            safe = {alpha: guarantee.model_copy(update={"alpha": alpha}).first_safe(losses[name]) for alpha in _ALPHAS}
            others = [(alpha, grid[place]) for alpha, place in safe.items() if place is not None]
            left_out = guarantee.left_out_loss(losses[name])
            bounds[name] = Bound(threshold=grid[index], patients=count, left_out_loss=left_out, by_alpha=others)
    return bounds
