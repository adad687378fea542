"""All that is known about one case, and its row in ``cases.csv``."""

from dataclasses import dataclass
from typing import Any

from uqmed.calibration.appearance import sketch
from uqmed.calibration.records import CaseRecord, Signals
from uqmed.datasets.sample import Sample
from uqmed.inferers import Prediction
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel, spatial_dims
from uqmed.model.result import Result

Row = dict[str, Any]

FIRST_COLUMNS = (
    *("case_id", "patient_id", "status", "message"),
    *("uncertainty", "expected_quality", "shift_p", "decision", "reason"),
)


@dataclass(frozen=True, eq=False)
class Assessment:
    sample: Sample
    observation: Observation
    result: Result
    row: Row  # handlers add to it


def assess(model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None) -> Assessment:
    observation, signals = model.observe(sample, prediction)
    scan = sample.scan
    volume = scan.voxel_volume if scan else 1.0
    result = model.decide(observation.prediction, signals, site=sample.site, voxel_volume=volume, doubts=sample.doubts)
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
        row["volume_unit"] = "mm3" if scan and not scan.is_picture else "pixels"
    row |= {name: float(values[0]) for name, values in numbers.items() if values is not None}
    if sample.label is not None:
        row["quality"] = model.task.quality(observation)
        triage = (thresholds := model.calibration.thresholds) and thresholds.triage
        if (level := triage.rule.failure_threshold if triage else model.task.failure_level) is not None:
            row["failed"] = int(row["quality"] < level)
        row |= model.task.achieved(observation, result.bounds)
    return Assessment(sample, observation, result, row)


def error_row(case_id: str, patient_id: str, message: str) -> Row:
    row: Row = dict.fromkeys(FIRST_COLUMNS)
    row |= {"case_id": case_id, "patient_id": patient_id, "status": "error", "message": message}
    return row | {"decision": "review", "reason": "The case could not be processed."}


def record_of(
    model: UncertaintyModel, sample: Sample, observation: Observation, signals: Signals, *, losses: bool = False
) -> CaseRecord:
    """What calibration keeps of a case."""
    return CaseRecord(
        patient_id=sample.patient_id,
        signals=signals,
        spatial_dims=spatial_dims(observation.prediction),
        site=sample.site,
        quality=float("nan") if sample.label is None else model.task.quality(observation),
        losses=model.task.losses(observation) if losses else {},
        truth=model.task.truth(observation),
        is_networks_own=observation.is_networks_own,
    )
