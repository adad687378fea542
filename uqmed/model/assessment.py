"""From a sample to its bounds, its decision and its row in ``cases.csv``."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from uqmed.calibration.appearance import sketch
from uqmed.calibration.records import Signals, doubles
from uqmed.calibration.shift import is_shifted
from uqmed.calibration.state import Calibration, Thresholds
from uqmed.datasets.sample import Sample
from uqmed.inferers import Prediction
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel
from uqmed.model.observing import observe
from uqmed.model.result import Result

Row = dict[str, Any]

FIRST_COLUMNS = (
    *("case_id", "patient_id", "status", "message"),
    *("uncertainty", "expected_quality", "shift_p", "decision", "reason"),
)
_OUTDATED = (
    "An earlier uqmed calibrated this model, with a triage that had no guarantee. Recalibrate it to accept cases."
)


@dataclass(frozen=True, eq=False)
class Assessment:
    sample: Sample
    observation: Observation
    result: Result
    row: Row


def assess(model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None) -> Assessment:
    """The one way from an image to a result. A sample that is a batch of several cases gets an empty row."""
    observation, signals = observe(model, sample, prediction)
    result = _result(model, sample, observation.prediction, signals)
    row = _row(model, sample, observation, signals, result) if len(sample.inputs) == 1 else {}
    return Assessment(sample, observation, result, row)


def shift_columns(calibration: Calibration, signals: Signals) -> dict[str, np.ndarray]:
    """The score, its p-value and each detector's. Without calibration there are none."""
    estimates, thresholds = calibration.estimates, calibration.thresholds
    if not (estimates and thresholds and (reference := thresholds.shift)):
        return {}
    distances = reference.with_appearance(estimates.distances(signals), signals.appearance)
    score = reference.score(distances)
    found = {f"shift_p_{name}": reference.p_value(values, name).numpy() for name, values in distances.items()}
    return {"shift_p": reference.p_value(score).numpy(), "shift_distance": score.numpy(), **found}


def _result(model: UncertaintyModel, sample: Sample, prediction: Prediction, signals: Signals) -> Result:
    estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
    expected = None if estimates is None else estimates.quality.expect(signals.scores).numpy()
    shift = shift_columns(model.calibration, signals)
    caveat = " ".join([*sample.doubts, _caveat(thresholds, prediction.spatial_dims, sample.site)]).strip()
    accepted = [False] * len(signals.uncertainty)
    if thresholds and shift and expected is not None and not caveat:
        accepted = thresholds.accepts(doubles(expected), doubles(shift["shift_p"])).tolist()
    triage, name, reasons = thresholds and thresholds.triage, model.task.quality_name, []
    for index, is_accepted in enumerate(accepted):
        objections, own = [caveat], np.nan if expected is None else expected[index]
        if shift and is_shifted(p_value := shift["shift_p"][index]):
            objections.append(f"The scan is unlike the calibration data (shift p = {p_value:.3f}).")
        if thresholds:
            objections.append(triage.objection(own, name) if triage else _OUTDATED)
        reasons.append(triage.approval(own, name) if triage and is_accepted else " ".join(filter(None, objections)))
    return Result(
        distribution=prediction,
        bounds=model.task.bounds(prediction, thresholds.for_site(sample.site) if thresholds else {}),
        voxel_volume=np.asarray(sample.scan.voxel_volume if sample.scan else 1.0),
        case_uncertainty=signals.uncertainty,
        expected_quality=expected,
        shift=shift,
        decision=["accept" if is_accepted else "review" for is_accepted in accepted],
        reason=reasons,
        caveat=caveat,
    )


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
    numbers = {
        "uncertainty": result.case_uncertainty,
        "expected_quality": result.expected_quality,
        **result.volumes,
        **signals.scores,
        **result.shift,
    }
    row: Row = dict.fromkeys(FIRST_COLUMNS)
    row |= {"case_id": sample.case_id, "patient_id": sample.patient_id, "status": "ok", "message": result.caveat}
    row |= {"decision": result.decision[0], "reason": result.reason[0]}
    row["guarantee"] = "void" if result.caveat else "valid"
    if not sample.person and (bits := sketch(sample.image)):
        row["_sketch"] = bits
    row |= model.task.answers(observation, result.bounds)
    row |= {name: text for name, text in (("site", sample.site), ("group", sample.group)) if text}
    if result.volumes:
        row["volume_unit"] = "mm3" if sample.scan and not sample.scan.is_picture else "pixels"
    row |= {name: float(values[0]) for name, values in numbers.items() if values is not None}
    if sample.label is not None:
        row["quality"] = model.task.quality(observation)
        triage = (thresholds := model.calibration.thresholds) and thresholds.triage
        if (level := triage.rule.failure_threshold if triage else model.task.failure_level) is not None:
            row["failed"] = int(row["quality"] < level)
        row |= model.task.achieved(observation, result.bounds)
    return row


def error_row(case_id: str, patient_id: str, message: str) -> Row:
    row: Row = dict.fromkeys(FIRST_COLUMNS)
    row |= {"case_id": case_id, "patient_id": patient_id, "status": "error", "message": message}
    return row | {"decision": "review", "reason": "The case could not be processed."}
