"""From a sample to its bounds, its decision and its row in ``cases.csv``."""

import math
from dataclasses import dataclass

import numpy as np

from uqmed.calibration.appearance import sketch
from uqmed.calibration.estimates import expected_quality
from uqmed.calibration.examination import Examination
from uqmed.calibration.records import Signals
from uqmed.calibration.shift import is_shifted
from uqmed.calibration.state import Calibration, Thresholds
from uqmed.datasets.sample import Sample
from uqmed.errors import listed
from uqmed.inferers import Prediction
from uqmed.io.scan import Note
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel
from uqmed.model.observing import examine, observe
from uqmed.model.orienting import objections_to_orientation
from uqmed.model.result import Result
from uqmed.model.unit_rows import UnitRows
from uqmed.structures.rows import LESIONS, STRUCTURES, Row, objected, urgency
from uqmed.tasks.mask_bounds import bounds_the_absent
from uqmed.tasks.one_object import OneObject

FIRST_COLUMNS = (
    *("case_id", "patient_id", "status", "message"),
    *("uncertainty", "expected_quality", "shift_p", "decision", "reason"),
)
_OUTDATED = (
    "An earlier uqmed calibrated this model, with a triage that had no guarantee. Recalibrate it to accept cases."
)
_UNJUDGED = "The structures cannot be judged, as the validation cases had another number of dimensions."
_FAR = "The scan is grossly unlike nearly all calibration scans."
_ALL_IS_WELL = "Every structure is plausible and meets the threshold, and no shift was found."
_FINDINGS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Assessment:
    sample: Sample
    observation: Observation
    result: Result
    row: Row


def assess(model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None) -> Assessment:
    """The one way from an image to a result. A sample that is a batch of several cases gets an empty row."""
    return assess_observed(model, sample, *observe(model, sample, prediction))


def assess_observed(model: UncertaintyModel, sample: Sample, observation: Observation, signals: Signals) -> Assessment:
    result = _result(model, sample, observation, signals)
    row = _row(model, sample, observation, signals, result) if len(sample.inputs) == 1 else {}
    return Assessment(sample, observation, result, row)


def shift_of(calibration: Calibration, signals: Signals) -> tuple[dict[str, np.ndarray], list[str]]:
    """The columns of the score, its p-value and each detector's, and for each case any objection."""
    estimates, thresholds = calibration.estimates, calibration.thresholds
    if not (estimates and thresholds and (reference := thresholds.shift)):
        return {}, [""] * len(signals.uncertainty)
    distances = reference.with_appearance(estimates.distances(signals), signals.appearance)
    p_values = reference.p_value(score := reference.score(distances)).numpy()
    found = {f"shift_p_{name}": reference.p_value(values, name).numpy() for name, values in distances.items()}
    objections = [
        f"The scan is unlike the calibration data (shift p = {p_value:.3f})." if is_shifted(p_value) else _FAR * is_far
        for p_value, is_far in zip(p_values, reference.is_far(distances).tolist(), strict=True)
    ]
    return {"shift_p": p_values, "shift_distance": score.numpy(), **found}, objections


def _result(model: UncertaintyModel, sample: Sample, observation: Observation, signals: Signals) -> Result:
    estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
    prediction = observation.prediction
    examined, (shift, unlike) = examine(model, observation, signals), shift_of(model.calibration, signals)
    expected = None if estimates is None else expected_quality(estimates, signals, examined)
    doubts = [doubt for doubt in sample.doubts if not isinstance(doubt, Note)]
    doubts += [_caveat(thresholds, prediction.spatial_dims, sample.site), *(case.objection for case in examined[:1])]
    doubts += [model.task.doubt(observation)] if isinstance(model.task, OneObject) else []
    flaws = _flaws(model, sample, signals)
    doubts += [flaws.pop()] if len(flaws) == 1 else []  # a caveat is of a whole batch
    result = Result(
        task=model.task,
        distribution=prediction,
        bounds=model.task.bounds(prediction, thresholds.for_site(sample.site) if thresholds else {}),
        written_structures=sample.structures,
        voxel_volume=np.asarray(sample.voxel_volume),
        case_uncertainty=signals.uncertainty,
        expected_quality=expected,
        shift=shift,
        caveat=" ".join(filter(None, doubts)),
    )
    if sample.label is not None:
        result.achieved.update(model.task.achieved(observation, result.bounds))
        for case in examined if thresholds else ():
            result.achieved.update(case.achieved(thresholds.for_site(sample.site)))  # type: ignore[union-attr]
    for index in range(len(signals.uncertainty)):
        units = _unit_rows(model, sample, result, examined[index], index) if examined else {}
        is_judged = bool(examined and examined[index].verdicts)
        objections = [result.caveat, *flaws[index : index + 1], unlike[index]]
        result.decided.append(_decided(model, result, index, units, is_judged, objections))
    return result


def _flaws(model: UncertaintyModel, sample: Sample, signals: Signals) -> list[str]:
    """For each case, what seems wrong with its images."""
    modalities = (thresholds := model.calibration.thresholds) and thresholds.modalities
    mixed = [modalities.objection(found) if modalities else "" for found in signals.agreements]
    return [turn or mix for turn, mix in zip(objections_to_orientation(model, sample, signals), mixed, strict=True)]


def _unit_rows(model: UncertaintyModel, sample: Sample, result: Result, case: Examination, index: int) -> Row:
    thresholds = model.calibration.thresholds
    voxel = float(np.broadcast_to(result.voxel_volume, len(result.case_uncertainty))[index])
    numbers = {name: float(voxels[index]) * voxel for name, voxels in result.bounds.volumes.items()} | result.achieved
    bounds = thresholds.bounds_at(sample.site) if thresholds else {}
    takes_empty = bounds_the_absent(result.distribution)  # type: ignore[arg-type]
    rows = UnitRows(case, model.calibration, bounds, numbers, voxel, sample.affines[index], takes_empty)
    return {STRUCTURES: rows.structures()} | ({LESIONS: rows.lesions} if case.units.lesions else {})


def _decided(
    model: UncertaintyModel, result: Result, index: int, units: Row, is_judged: bool, objections: list[str]
) -> Row:
    """A case is accepted if nothing objects to it as a whole, and none of its structures needs review."""
    thresholds, name, structures = model.calibration.thresholds, model.task.quality_name, units.get(STRUCTURES, [])
    triage = thresholds and thresholds.triage
    expected = np.nan if result.expected_quality is None else result.expected_quality[index]
    is_several = len(model.task.structures or ()) > 1
    if not triage:
        objections.append(_OUTDATED if thresholds else "")
    elif is_several:
        objections.append(triage.refusal or ("" if is_judged or result.caveat else _UNJUDGED))
        objections.append("" if any(unit["decision"] for unit in structures) else "No structure was found.")
    else:
        objections.append(triage.objection(expected, name))
    doubted = [unit for unit in structures if unit["decision"] == "review"]
    if doubted:
        row = units | {"decision": "review", "reason": _findings(doubted) if is_several else doubted[0]["reason"]}
    elif is_several or not triage or triage.accept_from is None:
        row = units | {"decision": "accept", "reason": _ALL_IS_WELL}
    else:
        row = units | {"decision": "accept", "reason": triage.approval(expected, name)}
        for unit in (unit for unit in structures if unit["decision"]):
            unit["reason"] = row["reason"]
    return objected(row, cause) if (cause := " ".join(filter(None, objections))) else row


def _findings(doubted: list[Row]) -> str:
    """The implausible ones say what they are, and the others are listed."""
    named = [unit for unit in doubted if unit["_finding"]][:_FINDINGS_SHOWN]
    others = [unit["structure"] for unit in sorted(doubted, key=urgency) if unit not in named]
    rest = [f"{'Also to' if named else 'To'} review: {listed(others, most=8)}."] if others else []
    return " ".join([*(unit["reason"] for unit in named), *rest])


def _caveat(thresholds: Thresholds | None, dims: int, site: str | None) -> str:
    if thresholds is None:
        return "The model is not calibrated, so it gives no bounds and accepts no case."
    if dims not in thresholds.spatial_dims:
        return (
            f"The model was calibrated on {thresholds.spatial_dims[0]}D cases, so its {dims}D bounds carry no "
            f"guarantee until it is recalibrated on {'volumes' if dims == 3 else 'such cases'}."
        )
    if thresholds.site_bounds and not site:
        return "The model is calibrated per site and this case names none, so its bounds hold only over all sites."
    if thresholds.site_bounds and not thresholds.for_site(site):
        return f"The model is calibrated per site and has no bounds for the site {site!r}."
    return ""


def _row(model: UncertaintyModel, sample: Sample, observation: Observation, signals: Signals, result: Result) -> Row:
    """With several structures, what is of one of them stands in its own row alone."""
    is_several, (decided,) = len(model.task.structures or ()) > 1, result.decided
    numbers = {"uncertainty": result.case_uncertainty, "expected_quality": result.expected_quality}
    numbers |= ({} if is_several else result.volumes) | signals.scores | result.shift
    message = " ".join([result.caveat, *(doubt for doubt in sample.doubts if isinstance(doubt, Note))]).strip()
    row: Row = dict.fromkeys(FIRST_COLUMNS) | decided
    row |= {"case_id": sample.case_id, "patient_id": sample.patient_id, "status": "ok", "message": message}
    row["guarantee"] = "void" if result.caveat else "valid"
    if not sample.person and sample.has_image and (bits := sketch(sample.image)):
        row["_sketch"] = bits
    row |= model.task.answers(observation, result.bounds)
    row |= {name: text for name, text in (("site", sample.site), ("group", sample.group)) if text}
    if result.bounds.volumes:
        row["volume_unit"] = "mm3" if sample.affines[0] is not None else "pixels"
    row |= {name: float(values[0]) for name, values in numbers.items() if values is not None}
    if sample.label is not None and not math.isnan(quality := model.task.quality(observation)):
        row["quality"], triage = quality, (thresholds := model.calibration.thresholds) and thresholds.triage
        if (level := triage.rule.failure_threshold if triage else model.task.failure_level) is not None:
            for unit in (unit for unit in row.get(STRUCTURES, ()) if unit["dice"] is not None):
                unit["failed"] = int(unit["dice"] < level)
            row["failed"] = int(any(unit.get("failed") for unit in row[STRUCTURES]) if is_several else quality < level)
        row |= {} if is_several else result.achieved
    return row


def error_row(case_id: str, patient_id: str, message: str) -> Row:
    row: Row = dict.fromkeys(FIRST_COLUMNS)
    row |= {"case_id": case_id, "patient_id": patient_id, "status": "error", "message": message}
    return row | {"decision": "review", "reason": "The case could not be processed."}
