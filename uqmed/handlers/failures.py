"""Failure detection, from the cases' rows."""

import numpy as np
import pandas as pd

from uqmed.handlers.base import CaseHandler, Summary
from uqmed.metrics import failures
from uqmed.metrics.statistics import percentile_intervals, resampled_counts


class FailureDetection(CaseHandler):
    """How well each case score finds the failures: ``failure_<score>_auroc`` and the like.

    The task says what a failure is: a below-average quality, or a wrong answer.

    Where cases have a ``group``, as the slices of one nodule do, the groups' means give ``group_failure_…`` too.
    """

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        table = summary.table()
        if "quality" not in table:
            return
        signs = {**self.model.task.detectors, "expected_quality": -1}
        signs = {name: sign for name, sign in signs.items() if name in table}
        levels = {"failure_": table}
        if "group" in table:
            groups = table.groupby(["patient_id", "group"], as_index=False)
            levels["group_failure_"] = groups[[*signs, "quality"]].mean()
        for prefix, cases in levels.items():
            doubts = {name: sign * cases[name].to_numpy(float) for name, sign in signs.items()}
            quality, patients = cases["quality"].to_numpy(float), pd.factorize(cases["patient_id"])[0]
            metrics.update(self._detection(prefix, doubts, quality, np.arange(len(cases))))
            draws = (
                np.repeat(np.arange(len(cases)), times[patients]) for times in resampled_counts(patients.max() + 1)
            )
            summary.intervals.update(
                percentile_intervals(self._detection(prefix, doubts, quality, draw) for draw in draws)
            )
            if cases is table:
                failed = self.model.task.failed(quality)
                for name, doubt in {**doubts, "best": failed}.items():
                    summary.curves[f"risk_coverage_{name}"] = failures.risk_coverage_curve(doubt, failed)

    def _detection(
        self, prefix: str, doubts: dict[str, np.ndarray], quality: np.ndarray, cases: np.ndarray
    ) -> dict[str, float]:
        failed = self.model.task.failed(quality[cases])
        found = failures.baselines(failed)
        for score, doubt in doubts.items():
            found |= {f"{score}_{name}": value for name, value in failures.detection(doubt[cases], failed).items()}
        return {prefix + name: value for name, value in found.items()}
