"""Whether the promises apply to a batch of cases, and whether they were kept."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from uqmed.calibration.bounds import Bound
from uqmed.calibration.guarantees import Guarantee, percent
from uqmed.calibration.shift import BATCH_LEVEL, BatchShift, ShiftReference
from uqmed.calibration.slices import runs_of_slices
from uqmed.calibration.state import Thresholds
from uqmed.categorical import suffixes
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row
from uqmed.structures.names import FEW
from uqmed.structures.rows import objected
from uqmed.summary.estimates import interval_of_mean
from uqmed.summary.findings import Promise


def tested_as_batch(reference: ShiftReference | None, rows: Sequence[Row]) -> tuple[list[Row], BatchShift | None]:
    """The rows and the test. Where the new cases as a whole are unlike the calibration data, each one's row says so."""
    if reference is None or not (new := list(filter(_is_untested, rows))):
        return list(rows), None
    patients = np.array([f"id {row['patient_id']}" for row in new], dtype=object)
    unnamed = [index for index, row in enumerate(new) if "_sketch" in row]
    if (runs := runs_of_slices([new[index]["_sketch"] for index in unnamed])) is not None:
        patients[unnamed] = [f"run {number}" for number in runs]
    scores, expected = (np.array([row[name] for row in new]) for name in ("shift_distance", "expected_quality"))
    shift = reference.test_batch(scores, expected, patients)
    return [_void(row, shift) if shift.p_value <= BATCH_LEVEL and _is_untested(row) else row for row in rows], shift


def _is_untested(row: Row) -> bool:
    return not row.get("_settled") and row.get("shift_distance") is not None


def _void(row: Row, shift: BatchShift) -> Row:
    cause = (
        f"The cases of this run as a whole are {'harder than' if shift.is_harder else 'unlike'} the calibration data "
        f"(p = {shift.p_value:.2g}), so the guarantees are void. Recalibrate on labelled patients from this source."
    )
    return objected(row, cause) | {"guarantee": "void", "message": f"{row['message']} {cause}".strip()}


def promises(model: UncertaintyModel, table: pd.DataFrame | None = None) -> list[Promise]:
    """Each bound's promise, with what a table of cases or structures shows of it. Structures share their sentences."""
    if (thresholds := model.calibration.thresholds) is None:
        return []
    kinds = defaultdict(list)
    for name, bound in thresholds.bounds.items():
        kinds[name.partition("_")[0] if model.task.structures else name].append(bound)
    return [_promise(model, thresholds.guarantee, name, bounds, table) for name, bounds in kinds.items()]


def lesion_notes(model: UncertaintyModel) -> list[str]:
    """What is promised of the lesions that are kept, and how many can never be shown."""
    thresholds, structures, notes = model.calibration.thresholds, model.task.structures, list[str]()
    if not (thresholds and thresholds.triage and structures):
        return notes
    rate, alpha = percent(thresholds.triage.rule.escape_rate), percent(thresholds.guarantee.alpha)
    for index, rule in thresholds.lesions.items():
        kept = f"on average, at most {rate} of a patient's candidates are false and yet kept."
        parts = [f"{structures[index].name}:", "too few patients had candidates." if rule.keep_from is None else kept]
        if (lost := rule.never_proposed) is not None:
            parts.append(f"In calibration, {lost:.0%} of a patient's lesions were never proposed, so are in no list.")
        if "missed" + suffixes(len(structures))[index] not in thresholds.bounds:
            parts.append(f"To miss at most {alpha} is out of reach, so all candidates are listed.")
        notes.append(" ".join(parts))
    return notes


def _promise(
    model: UncertaintyModel, guarantee: Guarantee, name: str, bounds: list[Bound], table: pd.DataFrame | None
) -> Promise:
    left_out = [bound.left_out_loss for bound in bounds if bound.left_out_loss is not None]
    sentence, patients = guarantee.sentence(model.task.bound_words(name)), max(bound.patients for bound in bounds)
    stated = name, sentence, patients, float(np.mean(left_out)) if left_out else None
    if table is None or f"loss_{name}" not in table:
        return Promise(*stated)
    losses = table.groupby("patient_id")[f"loss_{name}"].mean().dropna()
    if guarantee.form == "patient_share":
        interval = interval_of_mean(observed := losses <= guarantee.alpha)
        words, broken = f"of {len(losses)} patients kept to it", interval and interval[1] < guarantee.share
    else:
        interval = interval_of_mean(observed := losses)
        words, broken = f"mean loss over {len(losses)} patients", interval and interval[0] > guarantee.alpha
    return Promise(*stated, float(observed.mean()), words, interval, bool(broken))


def losses_by_alpha(model: UncertaintyModel, observation: Observation) -> dict[str, np.ndarray]:
    """The losses that each bound would have had with other values of alpha."""
    if (thresholds := model.calibration.thresholds) is None or len(model.task.structures or ()) > FEW:
        return {}
    kinds, found = model.task.bound_names(observation.prediction), {}
    for name, losses in model.task.losses(observation).items():
        if (bound := thresholds.bounds.get(name)) and bound.by_alpha:
            places = np.searchsorted(model.task.grids[kinds[name]], [threshold for _, threshold in bound.by_alpha])
            found[name] = losses[places.clip(max=len(losses) - 1)]
    return found


def loss_curves(thresholds: Thresholds, rows: Sequence[Row]) -> dict[str, Curve]:
    """The mean over patients of ``losses_by_alpha``."""
    losses: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, values in row.get("_losses", {}).items():
            losses[name][row["patient_id"]].append(values)
    return {
        f"bound_{name}": {
            "x": [alpha for alpha, _ in thresholds.bounds[name].by_alpha],
            "y": np.mean([np.mean(cases, axis=0) for cases in patients.values()], axis=0).tolist(),
        }
        for name, patients in losses.items()
    }
