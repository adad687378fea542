"""The metrics of a table of cases, with intervals from resampling its patients."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from uqmed.calibration.shift import is_shifted
from uqmed.metrics import failures
from uqmed.metrics.classes import truth_of
from uqmed.metrics.statistics import Curve, MetricSet, PatientSums, percentile_intervals, resampled_counts
from uqmed.model.assessment import Assessment
from uqmed.summary.findings import Interval

Failed = Callable[[np.ndarray], np.ndarray]  # from the cases' qualities


class Estimate(NamedTuple):
    values: dict[str, float]
    intervals: Callable[[], dict[str, Interval]]  # on demand, as they take most of the time
    curves: Mapping[str, Curve] = {}


def task_metrics(metric_set: MetricSet, table: pd.DataFrame) -> Estimate:
    """Pooled, and as means over patients under ``patient_``."""
    patients = PatientSums(metric_set)
    for patient_id, sums in table[["patient_id", "_sums"]].dropna().to_numpy():
        patients.add(patient_id, sums)
    pooled, means = patients.pooled(), {f"patient_{name}": mean for name, mean in patients.patient_means().items()}
    return Estimate(metric_set.summarise(pooled) | means, patients.intervals, metric_set.curves(pooled))


def class_outcomes(case: Assessment) -> np.ndarray:
    """For each class: whether it is true, whether it was chosen, its evidence, and whether it is in the set."""
    prediction, in_set = case.observation.prediction, case.result.upper
    parts = [truth_of(case.observation), prediction.chosen, prediction.evidence]
    parts += [parts[2] * np.nan if in_set is None else in_set]
    return np.stack([part[0].float().cpu().numpy() for part in parts])


def class_metrics(table: pd.DataFrame) -> Estimate:
    """``cases_<k>``, ``recall_<k>``, ``auc_<k>`` (one against the rest) and ``set_coverage_<k>``, and two means."""
    table = table.dropna(subset="_classes")
    outcomes = np.stack(table["_classes"].tolist()).astype(float)
    counts = {f"cases_{index}": float(count) for index, count in enumerate(outcomes[:, 0].sum(0)) if count}
    return Estimate(counts | _by_class(outcomes), partial(_bootstrap, _by_class, outcomes, table["patient_id"]))


def _by_class(outcomes: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
    for index, (truth, chosen, evidence, in_set) in enumerate(outcomes.T):
        if (true := truth > 0).any():
            found[f"recall_{index}"] = float(chosen[true].mean())
        if ranking := failures.detection(evidence, true):
            found[f"auc_{index}"] = ranking["auroc"]
        if len(covered := in_set[true & ~np.isnan(in_set)]):
            found[f"set_coverage_{index}"] = float(covered.mean())
    for name, prefix in (("auc", "auc_"), ("balanced_accuracy", "recall_")):
        if values := [value for key, value in found.items() if key.startswith(prefix)]:
            found[name] = float(np.mean(values))
    return found


def failure_detection(table: pd.DataFrame, signs: Mapping[str, int], failed: Failed) -> Iterator[Estimate]:
    """``failure_<score>_auroc`` and the like. The means of a ``group``, such as a nodule's slices, give their own."""
    names = [name for name in signs if name in table]
    levels = {"failure_": table}
    if "group" in table:
        levels["group_failure_"] = table.groupby(["patient_id", "group"], as_index=False)[["quality", *names]].mean()
    for prefix, units in levels.items():
        values = units[["quality", *names]].to_numpy(float) * [1, *map(signs.__getitem__, names)]
        statistic, curves, bad = partial(_detection, prefix, names, failed), {}, failed(values[:, 0])
        for name, doubt in zip([*names, "best"], [*values.T[1:], bad], strict=True) if units is table else ():
            curves[f"risk_coverage_{name}"] = failures.risk_coverage_curve(doubt, bad)
        yield Estimate(statistic(values), partial(_bootstrap, statistic, values, units["patient_id"]), curves)


def _detection(prefix: str, scores: list[str], failed: Failed, values: np.ndarray) -> dict[str, float]:
    quality, *doubts = values.T
    found = failures.baselines(bad := failed(quality))
    for score, doubt in zip(scores, doubts, strict=True):
        found |= {f"{score}_{name}": value for name, value in failures.detection(doubt, bad).items()}
    return {prefix + name: value for name, value in found.items()}


def patient_means(table: pd.DataFrame) -> Estimate:
    """``loss_<bound>``, the bounds' sizes, ``triage_…`` and ``shift_…``, with each patient weighing the same."""
    accepted = table["decision"] == "accept"
    columns = dict(table.filter(regex=r"^(loss_.*|set_size|(foreground_)?(coverage|width))$").items())
    columns["triage_accepted_share"] = accepted
    for name in table.filter(regex="^shift_p"):
        columns[name.replace("shift_p", "shift_flagged")] = is_shifted(table[name].to_numpy(float)).numpy()
    found = {name: float(table[name].median()) for name in table.filter(regex="^outer_ratio")}
    if "failed" in table:
        columns |= {"triage_overall_failure_rate": table["failed"], "triage_escape_rate": table["failed"] * accepted}
        if accepted.any():
            found["triage_failure_rate"] = float(table["failed"][accepted].mean())  # as the table's rows give it
    patients = pd.DataFrame(columns).astype(float).groupby(table["patient_id"]).mean()
    return Estimate(
        {"cases": float(len(table)), "patients": float(len(patients)), **patients.mean().to_dict(), **found},
        lambda: {name: ends for name in patients if (ends := interval_of_mean(patients[name].dropna()))},
    )


def interval_of_mean(values: pd.Series) -> Interval | None:
    """Of one value for each patient."""
    return _bootstrap(lambda drawn: {"mean": drawn.mean()}, values.to_numpy(float), values.index).get("mean")


def _bootstrap(
    statistic: Callable[[np.ndarray], dict[str, float]], values: np.ndarray, patient_ids: pd.Series | pd.Index
) -> dict[str, Interval]:
    patients, distinct = pd.factorize(patient_ids)
    draws = (np.repeat(values, times[patients], axis=0) for times in resampled_counts(len(distinct)))
    return percentile_intervals(map(statistic, draws))
