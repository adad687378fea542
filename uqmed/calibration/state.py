"""All that calibration finds, as it is stored in ``calibration.json``."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from uqmed.calibration.bounds import Bound, fit_bounds, warnings_about
from uqmed.calibration.estimates import FEWEST_TO_ESTIMATE, Estimates, expected_quality
from uqmed.calibration.guarantees import Guarantee
from uqmed.calibration.lesions import LesionRule
from uqmed.calibration.modalities import Modalities
from uqmed.calibration.orientation import Orientation
from uqmed.calibration.records import CaseRecord, patient_means, patient_numbers, signals_of
from uqmed.calibration.shift import PATIENTS_TO_FLAG, ShiftReference
from uqmed.calibration.structure_model import StructureModel
from uqmed.calibration.triage import Outcomes, Triage, TriageRule
from uqmed.errors import InputError
from uqmed.stored import LARGEST, Record, StoredFile

_FACTORS = ("interval", "volume", "margin")  # the bounds whose threshold multiplies a width
_SHARING = ("outer", "inner", "volume", "dice", "margin")
_LEAST_SHARE = 0.1  # a few single slices among volumes promise nothing for slices
_RARE = 19  # a structure that is expected in fewer calibration patients shares its thresholds


class Thresholds(Record):
    """What the calibration patients set."""

    guarantee: Guarantee
    patients: PositiveInt
    cases: PositiveInt
    spatial_dims: list[int] = Field(min_length=1)
    bounds: dict[str, Bound]
    site_bounds: dict[str, dict[str, Bound]]
    shift: ShiftReference | None
    orientation: Orientation | None = None
    modalities: Modalities | None = None
    triage: Triage | None  # None in format 1, whose threshold had no guarantee
    warnings: list[str]
    source: str = ""  # the name of the calibration data
    is_networks_own: bool | None = None  # as in ``CaseRecord``, of all cases; format 1 does not say
    lesions: dict[int, LesionRule] = {}  # noqa: RUF012 (by the structure's place)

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
        scored, patients = [record for record in records if record.signals], patient_numbers(records).max() + 1
        sites = sorted({record.site for record in records if record.site}) if guarantee.per_site else []
        if guarantee.per_site and not sites:
            raise InputError("No calibration case names a site. Add the column site, or pass --per_site false.")
        examined, warnings = scored[0].examination, list[str]()
        model = estimates.structures if estimates and examined and len(examined.structures) > 1 else None

        def fitted(some: Sequence[CaseRecord], where: str) -> dict[str, Bound]:
            is_rare = model.share * len({record.patient_id for record in some}) < _RARE if model else ()
            rare = {f"{kind}_{index + 1}" for index in np.flatnonzero(is_rare) for kind in _SHARING}
            bounds, lacking = fit_bounds(some, grids, guarantee, rare if sum(is_rare) > 1 else ())
            warnings.extend(warnings_about(lacking, guarantee, examined.structures.names if examined else (), where))
            return bounds

        bounds = fitted(records, "")
        site_bounds = {site: fitted([r for r in records if r.site == site], f" at site {site}") for site in sites}
        shift, triage = _fit_triage(records, estimates, rule)
        kinds, signals = Counter(record.spatial_dims for record in scored), signals_of(scored)
        return cls(
            guarantee=guarantee,
            patients=patients,
            cases=len(records),
            spatial_dims=sorted(dims for dims, count in kinds.items() if count >= _LEAST_SHARE * len(scored)),
            bounds=bounds,
            site_bounds=site_bounds,
            shift=shift,
            orientation=Orientation.fit(signals.layouts, patient_numbers(scored)) if signals.layouts else None,
            modalities=Modalities.fit(signals.agreements, patient_numbers(scored)) if signals.agreements else None,
            triage=triage,
            warnings=warnings,
            source=source,
            lesions=_fit_lesions(scored, rule.escape_rate),
            is_networks_own=all(record.is_networks_own for record in scored),
        )

    @property
    def settings(self) -> dict[str, Any]:
        return self.guarantee.model_dump() | (self.triage.rule.model_dump(exclude={"delta"}) if self.triage else {})

    @property
    def origin(self) -> str:
        """Whom the promises rest on, in words."""
        return f"{self.patients:,} patient{'s' * (self.patients != 1)}" + (f" of {self.source}" if self.source else "")

    def bounds_at(self, site: str | None) -> dict[str, Bound]:
        """A named site gets its own or none, as the pooled guarantee need not hold within it."""
        return self.site_bounds.get(site, {}) if site and self.site_bounds else self.bounds

    def for_site(self, site: str | None) -> dict[str, float]:
        return {name: bound.threshold for name, bound in self.bounds_at(site).items()}


class Calibration(StoredFile):
    newest_version = 2
    format_version: int = 2
    weights: str = ""  # a digest of the weights that this belongs to
    scales: dict[str, Annotated[float, Field(gt=0, le=LARGEST)]] = {}  # noqa: RUF012 (pydantic copies it)
    estimates: Estimates | None = None
    thresholds: Thresholds | None = None

    @property
    def structure_model(self) -> StructureModel | None:
        return self.estimates.structures if self.estimates else None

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
    examined = [record.examination for record in scored if record.examination]
    expected[is_scored] = expected_quality(estimates, signals, examined)
    quality = np.where(is_scored, [record.quality for record in records], -np.inf)
    distances = estimates.distances(signals)
    shift = ShiftReference.fit(distances, signals.appearance, expected[is_scored], patient_numbers(scored))
    refusal = ""
    if shift.patient_count < PATIENTS_TO_FLAG:
        refusal = f"The check for shift needs {PATIENTS_TO_FLAG} calibration patients, and had {shift.patient_count}."
    elif estimates.quality.is_chance and not _beats_the_commonest_answer(scored):
        refusal = "The model was not clearly better than always giving the commonest answer, so it accepts no case."
    elif (lead := _mean_lead(scored)) <= 0:
        refusal = (
            f"The best linear map of each input was better than the model, by {abs(lead):.1f} dB in the foreground, "
            "so it accepts no case."
        )
    if examined and len(examined[0].structures) > 1:
        return shift, _fit_structure_triage(records, estimates, rule, refusal)
    validation = Outcomes(estimates.held_out, estimates.true_quality, np.array(estimates.patients))
    is_known = ~np.isnan(quality)
    calibration = Outcomes(expected[is_known], quality[is_known], patients[is_known])
    return shift, Triage.fit(rule, validation, calibration, right_or_wrong=estimates.quality.is_chance, refusal=refusal)


def _fit_structure_triage(
    records: Sequence[CaseRecord], estimates: Estimates, rule: TriageRule, refusal: str
) -> Triage:
    """Each unit counts, and each patient's units weigh one together. A case that could not be scored is the worst."""
    if (model := estimates.structures) is None:
        refusal = "The model has no estimates for single structures. Calibrate it with validation patients too."
        return Triage(rule=rule, refusal=refusal, of_structures=True)
    units = []
    for record, patient in zip(records, patient_numbers(records), strict=True):
        if (case := record.examination) is None or case.units.truths is None:
            units.append((np.inf, -np.inf, patient))
        else:
            dice = case.units.truths.dice
            units += [(case.expected[i], dice[i], patient) for i in np.flatnonzero(case.is_unit & ~np.isnan(dice))]
    if not units:
        return Triage(rule=rule, refusal="No calibration patient had an annotated structure.", of_structures=True)
    validation = Outcomes(model.held_out, model.true_dice, np.array(model.patients))
    return Triage.fit(rule, validation, Outcomes(*np.transpose(units)), refusal=refusal, of_structures=True)


def _fit_lesions(records: Sequence[CaseRecord], rate: float) -> dict[int, LesionRule]:
    cases = defaultdict(list)
    for record, patient in zip(records, patient_numbers(records), strict=True):
        if (case := record.examination) and case.verdicts:
            for index, logits in case.verdicts.lesion_logits.items():
                if case.units.lesions[index].is_true is not None:
                    cases[index].append((case.units.lesions[index], logits, patient))
    return {index: LesionRule.fit(own, rate) for index, own in cases.items()}


def _mean_lead(records: Sequence[CaseRecord]) -> float:
    known = [record for record in records if not np.isnan(record.lead)]
    leads = np.array([record.lead for record in known])
    return float(patient_means(leads, patient_numbers(known)).mean()) if known else np.nan


def _beats_the_commonest_answer(records: Sequence[CaseRecord]) -> bool:
    """By two standard errors over patients."""
    ((commonest, _),) = Counter(record.truth for record in records).most_common(1)
    gains = np.array([record.quality - (record.truth == commonest) for record in records])
    gains = patient_means(gains, patient_numbers(records))
    return bool(gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)))
