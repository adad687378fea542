"""What the rows of a run's structures add up to."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from uqmed.calibration.structure_model import StructureModel
from uqmed.metrics import failures
from uqmed.structures.rows import STRUCTURES, Row
from uqmed.summary.estimates import Estimate, interval_of_mean
from uqmed.summary.findings import Skill

_MEANS = ("expected_dice", "dice", "surface_dice", "hd95_mm")
_CLEARLY = 0.97  # the share of the baseline's error below which an estimate adds something


def table_of(rows: Sequence[Row], key: str = STRUCTURES) -> pd.DataFrame:
    """With each row's case, patient and guarantee."""
    shared = ("case_id", "patient_id", "guarantee")
    units = [unit | {name: row.get(name) for name in shared} for row in rows for unit in row.get(key, ())]
    return pd.DataFrame(units).dropna(axis=1, how="all").infer_objects()


def overall(units: pd.DataFrame, *, is_several: bool) -> Estimate:
    """Means over patients. With several structures, the figures of triage and of the bounds are of those too."""
    patients = _by_patient(units, is_several=is_several).drop(columns=["expected_dice", "dice"], errors="ignore")
    values = patients.mean().dropna().to_dict()
    if is_several and "outer_ratio" in units:
        values["outer_ratio"] = float(units["outer_ratio"].median())
    if is_several and "failed" in units and len(accepted := units["failed"][units["decision"] == "accept"].dropna()):
        values["triage_failure_rate"] = float(accepted.mean())
    return Estimate(
        values, lambda: {name: ends for name in patients if (ends := interval_of_mean(patients[name].dropna()))}
    )


def by_structure(units: pd.DataFrame, lesions: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Counts are of cases, and the other figures are means over patients."""
    found = {}
    for name, own in units.groupby("structure", sort=False) if len(units) else ():
        counts = {status: (own["status"] == status).sum() for status in ("found", "missing", "not_found")}
        if "annotated" in own:
            counts["unannotated"] = (own["annotated"] == 0).sum()
            counts["overlooked"] = ((own["status"] != "found") & (own.get("dice") == 0)).sum()
        means = _by_patient(own, is_several=True).mean().dropna().to_dict()
        kinds = _lesion_counts(lesions[lesions["structure"] == name]) if len(lesions) else {}
        found[str(name)] = {key: float(value) for key, value in (counts | means | kinds).items()}
    return found


def _by_patient(units: pd.DataFrame, *, is_several: bool) -> pd.DataFrame:
    columns = {name: units[name] for name in _MEANS if name in units}
    if is_several:
        decided = units["decision"].where(units["decision"] != "")
        columns |= dict(units.filter(regex="^loss_").items())
        columns["triage_accepted_share"] = decided.map({"accept": 1.0, "review": 0.0})
        if "failed" in units:
            failed = units["failed"].where(decided.notna())
            columns |= {"triage_overall_failure_rate": failed, "triage_escape_rate": failed * (decided == "accept")}
    return pd.DataFrame(columns, index=units.index).astype(float).groupby(units["patient_id"]).mean()


def _lesion_counts(lesions: pd.DataFrame) -> dict[str, int]:
    counts = {f"lesions_{decision}": (lesions["decision"] == decision).sum() for decision in ("keep", "doubt")}
    if "is_true" in lesions:
        is_false = lesions["is_true"] == 0
        counts |= {
            f"lesions_{word}_false": (is_false & (lesions["decision"] == word)).sum() for word in ("keep", "doubt")
        }
        counts["lesions_missed"] = (lesions["status"] == "missed").sum()
    return counts if len(lesions) else {}


def skill(units: pd.DataFrame, model: StructureModel | None, level: float | None) -> Skill | None:
    """Of the expected Dice, on these cases where they have labels, and else on the validation patients."""
    if model is None or level is None:
        return None
    where = "the validation patients, each left out of the fit"
    table = np.array([model.held_out, model.held_out_usual, model.true_dice])
    found = units.reindex(columns=["status", "expected_dice", "usual_dice", "dice"])
    if len(own := found[found.pop("status") == "found"].dropna(subset=["dice", "usual_dice"])):
        where, table = "these cases", own.fillna(0).to_numpy(float).T
    *estimates, true = table
    is_estimated = table[0] > 0  # an implausible structure has no estimate, and ranks as the worst
    if not is_estimated.any():
        return None
    error, usual_error = (float(np.sqrt(np.square(each - true)[is_estimated].mean())) for each in estimates)
    auroc, usual_auroc = (failures.detection(-each, true < level).get("auroc") for each in estimates)
    ranks_better = auroc is not None and usual_auroc is not None and auroc > usual_auroc + 0.02
    return Skill(
        where, len(true), error, usual_error, auroc, usual_auroc, error < _CLEARLY * usual_error or ranks_better
    )
