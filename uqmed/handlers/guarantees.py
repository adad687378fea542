"""What the bounds, the warning of shift and triage did, beside what they promise."""

import re
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd

from uqmed.calibration.shift import BATCH_LEVEL, ShiftReference, is_shifted
from uqmed.calibration.slices import runs_of_slices
from uqmed.calibration.state import Thresholds
from uqmed.handlers.base import CaseHandler, Summary
from uqmed.metrics.statistics import percentile_intervals, resampled_counts
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment
from uqmed.report.content import Interval, Promise

_Losses = dict[str, dict[str, list[np.ndarray]]]  # of each bound, patient and case


class GuaranteeCheck(CaseHandler):
    """Gives ``loss_<bound>``, the bounds' sizes, ``triage_…`` and ``shift_…``, each as a mean over patients.

    It tests the batch for shift, and sends all of a shifted one to review, so attach it before the writers.

    Without labels there are only the shares of accepted and flagged cases.
    """

    def reset(self) -> None:
        self._losses: _Losses = defaultdict(partial(defaultdict, list))
        self._calibrated_on, self._has_new_cases = set(self.model.manifest.calibrated_on), False

    def add(self, case: Assessment) -> None:
        """Note the loss that other values of alpha would have given."""
        thresholds, task = self.model.calibration.thresholds, self.model.task
        if thresholds is None or case.sample.label is None:
            return
        self._has_new_cases |= case.sample.content not in self._calibrated_on
        kinds = task.bound_names(case.observation.prediction)
        for name, losses in task.losses(case.observation).items():
            if (bound := thresholds.bounds.get(name)) and bound.by_alpha:
                places = np.searchsorted(task.grids[kinds[name]], [threshold for _, threshold in bound.by_alpha])
                self._losses[name][case.sample.patient_id].append(losses[places.clip(max=len(losses) - 1)])

    def collected(self) -> tuple[_Losses, bool]:
        return self._losses, self._has_new_cases

    def merge(self, collected: tuple[_Losses, bool]) -> None:
        self._has_new_cases |= collected[1]
        for name, patients in collected[0].items():
            for patient, cases in patients.items():
                self._losses[name][patient] += cases

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        thresholds = self.model.calibration.thresholds
        if thresholds and thresholds.shift:
            _test_batch(thresholds.shift, summary, metrics)
        table = summary.table()
        if table.empty:
            return
        found, intervals = _observed(table)
        metrics.update(found)
        summary.intervals.update(intervals)
        for site, cases in table.groupby("site") if "site" in table else ():
            summary.sites.setdefault(str(site), {}).update(_observed(cases)[0])
        if thresholds is None or (covered := table[table["guarantee"] == "valid"]).empty:
            return
        for name, patients in self._losses.items() if self._has_new_cases else ():
            observed = np.mean([np.mean(cases, axis=0) for cases in patients.values()], axis=0)
            alphas = [alpha for alpha, _ in thresholds.bounds[name].by_alpha]
            summary.curves[f"bound_{name}"] = {"x": alphas, "y": observed.tolist()}
        # The patients who set a threshold keep to it by construction. Leaving each out in turn tells more.
        summary.promises += promises(self.model, covered.dropna(axis=1, how="all") if self._has_new_cases else None)


def _test_batch(reference: ShiftReference, summary: Summary, metrics: dict[str, float]) -> None:
    """Where the new cases as a whole are unlike the calibration data, each one's row says so."""
    rows = [row for row in summary.good_rows if not row.get("_settled") and row.get("shift_distance") is not None]
    if not rows:
        return
    patients = np.array([f"id {row['patient_id']}" for row in rows], dtype=object)
    unnamed = [index for index, row in enumerate(rows) if "_sketch" in row]
    if (runs := runs_of_slices([rows[index]["_sketch"] for index in unnamed])) is not None:
        patients[unnamed] = [f"run {number}" for number in runs]
    scores, expected = (np.array([row[name] for row in rows]) for name in ("shift_distance", "expected_quality"))
    summary.batch_shift = shift = reference.test_batch(scores, expected, patients)
    metrics["shift_batch_p"] = shift.p_value
    if shift.p_value > BATCH_LEVEL:
        return
    cause = (
        f"The cases of this run as a whole are {'harder than' if shift.is_harder else 'unlike'} the calibration data "
        f"(p = {shift.p_value:.2g}), so the guarantees are void. Recalibrate on labelled patients from this source."
    )
    for row in rows:
        own = row["reason"] if row["decision"] == "review" else ""
        row.update(decision="review", guarantee="void", reason=f"{cause} {own}".strip())
        row["message"] = f"{row['message']} {cause}".strip()


def promises(model: UncertaintyModel, table: pd.DataFrame | None = None) -> list[Promise]:
    """Each bound's promise, with what a table of cases shows of it."""
    thresholds = model.calibration.thresholds
    return [_promise(model, thresholds, name, table) for name in thresholds.bounds] if thresholds else []


def _promise(model: UncertaintyModel, thresholds: Thresholds, name: str, table: pd.DataFrame | None) -> Promise:
    guarantee, bound = thresholds.guarantee, thresholds.bounds[name]
    sentence = guarantee.sentence(model.task.bound_words(name))
    if table is None or f"loss_{name}" not in table:
        return Promise(name, sentence, bound.patients, bound.left_out_loss)
    losses = table.groupby("patient_id")[f"loss_{name}"].mean().dropna().to_numpy()
    if guarantee.form == "patient_share":
        observed, interval = _mean((losses <= guarantee.alpha).astype(float))
        words, broken = f"of {len(losses)} patients kept to it", interval and interval[1] < guarantee.share
    else:
        observed, interval = _mean(losses)
        words, broken = f"mean loss over {len(losses)} patients", interval and interval[0] > guarantee.alpha
    return Promise(name, sentence, bound.patients, bound.left_out_loss, observed, words, interval, bool(broken))


def _observed(table: pd.DataFrame) -> tuple[dict[str, float], dict[str, Interval]]:
    accepted, patients = (table["decision"] == "accept").to_numpy(), table["patient_id"].to_numpy()
    columns = {
        name: table[name] for name in table if re.fullmatch(r"loss_.*|set_size|(foreground_)?(coverage|width)", name)
    }
    columns["triage_accepted_share"] = pd.Series(accepted, table.index)
    for name in table.filter(regex="^shift_p"):
        flagged = is_shifted(table[name].to_numpy(float)).numpy()
        columns[name.replace("shift_p", "shift_flagged")] = pd.Series(flagged, table.index)
    if "failed" in table:
        columns["triage_overall_failure_rate"] = table["failed"]
        columns["triage_escape_rate"] = table["failed"] * accepted

    found, intervals = {"cases": float(len(table)), "patients": float(len(set(patients)))}, {}
    for name, values in pd.DataFrame(columns).astype(float).groupby(patients).mean().items():
        found[str(name)], interval = _mean(values.dropna().to_numpy())
        if interval:
            intervals[str(name)] = interval
    found |= {name: float(table[name].median()) for name in table.filter(regex="^outer_ratio")}
    if "failed" in table and accepted.any():
        found["triage_failure_rate"] = float(table["failed"][accepted].mean())  # as the table's rows give it
    return found, intervals


def _mean(values: np.ndarray) -> tuple[float, Interval | None]:
    resamples = ({"mean": times @ values / len(values)} for times in resampled_counts(len(values)))
    return float(values.mean()), percentile_intervals(resamples).get("mean")
