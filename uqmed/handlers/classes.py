"""A classifier's results for each class, and those that need all cases at once."""

import numpy as np
import pandas as pd

from uqmed.handlers.base import CaseHandler, Summary
from uqmed.metrics import failures
from uqmed.metrics.classes import truth_of
from uqmed.metrics.statistics import percentile_intervals, resampled_counts
from uqmed.model.assessment import Assessment


class ClassResults(CaseHandler):
    """Gives ``cases_<k>``, ``recall_<k>``, ``auc_<k>`` and ``set_coverage_<k>`` for the k-th class, counted from 0.

    ``auc`` and ``balanced_accuracy`` are the means of the AUCs, one class against the rest, and of the recalls.
    """

    def reset(self) -> None:
        self._cases: list[np.ndarray] = []
        self._patients: list[str] = []

    def add(self, case: Assessment) -> None:
        prediction, in_set = case.observation.prediction, case.result.upper
        parts = [truth_of(case.observation), prediction.chosen, prediction.evidence]
        parts += [parts[2] * np.nan if in_set is None else in_set]
        self._cases.append(np.stack([part[0].float().cpu().numpy() for part in parts]))
        self._patients.append(case.sample.patient_id)

    def collected(self) -> tuple[list[np.ndarray], list[str]]:
        return self._cases, self._patients

    def merge(self, collected: tuple[list[np.ndarray], list[str]]) -> None:
        self._cases += collected[0]
        self._patients += collected[1]

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        if not self._cases:
            return
        cases, patients = np.stack(self._cases), pd.factorize(np.array(self._patients))[0]
        metrics.update(_by_class(cases))
        draws = (np.repeat(cases, times[patients], axis=0) for times in resampled_counts(patients.max() + 1))
        intervals = percentile_intervals(map(_by_class, draws))
        summary.intervals.update({name: ends for name, ends in intervals.items() if not name.startswith("cases_")})


def _by_class(cases: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
    for index, (truth, chosen, evidence, in_set) in enumerate(cases.transpose(2, 1, 0).astype(float)):
        if not (true := truth > 0).any():
            continue
        found |= {f"cases_{index}": float(true.sum()), f"recall_{index}": float(chosen[true].mean())}
        if ranking := failures.detection(evidence, true):
            found[f"auc_{index}"] = ranking["auroc"]
        if len(covered := in_set[true & ~np.isnan(in_set)]):
            found[f"set_coverage_{index}"] = float(covered.mean())
    for name, prefix in (("auc", "auc_"), ("balanced_accuracy", "recall_")):
        if values := [value for key, value in found.items() if key.startswith(prefix)]:
            found[name] = float(np.mean(values))
    return found
