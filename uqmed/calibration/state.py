"""All that calibration finds, as it is stored in ``calibration.json``."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from uqmed.calibration.guarantees import Guarantee
from uqmed.calibration.quality import QualityModel
from uqmed.calibration.records import (
    CaseRecord,
    Signals,
    doubles,
    patient_losses,
    patient_means,
    patient_numbers,
    require_numbered,
    signals_of,
)
from uqmed.calibration.shift import FEATURES, PATIENTS_TO_FLAG, Gaussian, ShiftReference, is_shifted
from uqmed.calibration.triage import Outcomes, Triage, TriageRule
from uqmed.errors import InputError
from uqmed.stored import LARGEST, Array, Record, StoredFile, require_shapes

FEWEST_TO_ESTIMATE = 3
_ALPHAS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_FACTORS = ("interval", "volume")  # the bounds whose threshold multiplies a width
_CLASSES = ("set_", "labels_")  # those that put one class into a set


class Estimates(Record):
    """What is fitted on the training and validation patients, and never on those who set the thresholds."""

    quality: QualityModel
    features: Gaussian
    # The validation cases, from which triage takes the thresholds that it tries.
    held_out: Array
    true_quality: Array
    patients: list[int]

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
        return cls(
            quality=model, features=features, held_out=held_out, true_quality=quality, patients=patients.tolist()
        )

    def distances(self, signals: Signals) -> dict[str, Tensor]:
        """Ours, and two of the BayesCap paper's detectors, which decide nothing."""
        return {
            FEATURES: self.features.distance(signals.features),
            "uncertainty": doubles(signals.uncertainty),
            "features": doubles(signals.features - self.features.centre).norm(dim=1),
        }


class Bound(Record):
    threshold: float = Field(ge=-LARGEST, le=LARGEST)
    patients: NonNegativeInt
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
    triage: Triage | None  # None in format 1, whose threshold had no guarantee
    warnings: list[str]
    source: str = ""  # the name of the calibration data
    is_networks_own: bool | None = None  # as in ``CaseRecord``, of all cases; format 1 does not say

    @model_validator(mode="after")
    def _check(self) -> Self:
        for bounds in (self.bounds, *self.site_bounds.values()):
            if any(name.startswith(_FACTORS) and bound.threshold < 0 for name, bound in bounds.items()):
                raise ValueError("a negative threshold would put a lower bound above its upper bound")
        return self

    @classmethod
    def fit(
        cls,
        records: Sequence[CaseRecord],
        grids: Mapping[str, np.ndarray],
        estimates: Estimates | None,
        guarantee: Guarantee,
        rule: TriageRule,
        source: str = "",
    ) -> Self:
        """``grids`` holds, for each bound, the thresholds that the records' losses belong to."""
        scored, warnings = [record for record in records if record.signals], list[str]()
        sites = sorted({record.site for record in records if record.site}) if guarantee.per_site else []
        if guarantee.per_site and not sites:
            raise InputError("No calibration case names a site. Add the column site, or pass --per_site false.")
        bounds = _fit_bounds(records, grids, guarantee, warnings, "")
        site_bounds = {
            site: _fit_bounds([r for r in records if r.site == site], grids, guarantee, warnings, f" at site {site}")
            for site in sites
        }
        shift, triage = _fit_triage(records, estimates, rule)
        return cls(
            guarantee=guarantee,
            patients=patient_numbers(records).max() + 1,
            cases=len(records),
            spatial_dims=sorted({record.spatial_dims for record in scored}),
            bounds=bounds,
            site_bounds=site_bounds,
            shift=shift,
            triage=triage,
            warnings=warnings,
            source=source,
            is_networks_own=all(record.is_networks_own for record in scored),
        )

    @property
    def settings(self) -> dict[str, Any]:
        return self.guarantee.model_dump() | (self.triage.rule.model_dump(exclude={"delta"}) if self.triage else {})

    @property
    def origin(self) -> str:
        """Whom the promises rest on, in words."""
        return f"{self.patients:,} patient{'s' * (self.patients != 1)}" + (f" of {self.source}" if self.source else "")

    def accepts(self, expected: Tensor, shift_p: Tensor) -> Tensor:
        """Triage's decision on cases that raise no doubt. It takes tensors, so that an exported graph can run it."""
        threshold = self.triage.accept_from if self.triage else None
        return (expected >= (math.inf if threshold is None else threshold)) & ~is_shifted(shift_p)

    def for_site(self, site: str | None) -> dict[str, float]:
        """A named site gets its own thresholds or none, as the pooled guarantee need not hold within it."""
        bounds = self.site_bounds.get(site, {}) if site and self.site_bounds else self.bounds
        return {name: bound.threshold for name, bound in bounds.items()}


class Calibration(StoredFile):
    newest_version = 2
    format_version: int = 2
    weights: str = ""  # a digest of the weights that this belongs to
    scales: dict[str, Annotated[float, Field(gt=0, le=LARGEST)]] = {}  # noqa: RUF012 (pydantic copies it)
    estimates: Estimates | None = None
    thresholds: Thresholds | None = None

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        if estimates := content.get("estimates"):
            detectors = estimates.pop("detectors")
            estimates["features"] = {name: detectors[name] for name in ("centre", "spread", "whitening")}
        if thresholds := content.get("thresholds"):
            thresholds["triage"] = None
        return content


def _fit_triage(
    records: Sequence[CaseRecord], estimates: Estimates | None, rule: TriageRule
) -> tuple[ShiftReference | None, Triage]:
    if estimates is None:
        refusal = f"The model had fewer than {FEWEST_TO_ESTIMATE} validation patients to learn a case's quality from."
        return None, Triage(rule=rule, refusal=refusal)
    is_scored, signals = np.array([bool(record.signals) for record in records]), signals_of(records)
    scored = [record for record in records if record.signals]
    # The worst that a case can do to triage is to fail with the highest of expectations.
    expected, patients = np.full(len(records), np.inf), patient_numbers(records)
    expected[is_scored] = estimates.quality.expect(signals.scores).numpy()
    quality = np.where(is_scored, [record.quality for record in records], -np.inf)
    distances = estimates.distances(signals)
    shift = ShiftReference.fit(distances, signals.appearance, expected[is_scored], patient_numbers(scored))
    refusal = ""
    if shift.patient_count < PATIENTS_TO_FLAG:
        refusal = f"The check for shift needs {PATIENTS_TO_FLAG} calibration patients, and had {shift.patient_count}."
    elif estimates.quality.is_chance and not _beats_the_commonest_answer(scored):
        refusal = "The model was not clearly better than always giving the commonest answer, so it accepts no case."
    validation = Outcomes(estimates.held_out, estimates.true_quality, np.array(estimates.patients))
    calibration = Outcomes(expected, quality, patients)
    return shift, Triage.fit(rule, validation, calibration, right_or_wrong=estimates.quality.is_chance, refusal=refusal)


def _beats_the_commonest_answer(records: Sequence[CaseRecord]) -> bool:
    """By two standard errors over patients."""
    ((commonest, _),) = Counter(record.truth for record in records).most_common(1)
    gains = np.array([record.quality - (record.truth == commonest) for record in records])
    gains = patient_means(gains, patient_numbers(records))
    return bool(gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)))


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
        index = guarantee.first_safe(losses[name]) if count >= needed else None
        if index is None:
            is_class = name.startswith(_CLASSES)
            cause = (
                f"at alpha {guarantee.alpha:g} it needs at least {needed} calibration patients (about "
                f"{2 * needed + 2} to be tight), and there are {count}."
                if count < needed
                else f"on these {count} calibration patients, no threshold keeps the loss to alpha "
                f"{guarantee.alpha:g}. Raise alpha or add patients."
            )
            warnings.append(
                f"The bound '{name}'{where} {'always holds its class' if is_class else 'is left out'}: {cause}"
            )
            if is_class:
                bounds[name] = Bound(threshold=LARGEST, patients=count, left_out_loss=None)
        else:
            safe = {alpha: guarantee.model_copy(update={"alpha": alpha}).first_safe(losses[name]) for alpha in _ALPHAS}
            others = [(alpha, grid[place]) for alpha, place in safe.items() if place is not None]
            left_out = guarantee.left_out_loss(losses[name])
            bounds[name] = Bound(threshold=grid[index], patients=count, left_out_loss=left_out, by_alpha=others)
    return bounds
