"""Accuracy and calibration."""

from collections import defaultdict

from uqmed.handlers.base import CaseHandler, Summary
from uqmed.metrics.statistics import PatientSums, Statistics, total
from uqmed.model.assessment import Assessment


class UncertaintyMetrics(CaseHandler):
    """Puts the task's metrics into ``engine.state.metrics``: pooled, and as means over patients under ``patient_``.

    Each case's own go to its row. Intervals, curves and the results of each site go to ``engine.state.summary``.
    """

    def reset(self) -> None:
        self._metrics = self.model.task.metrics(self.model.calibration.scales)
        self._patients = PatientSums(self._metrics)
        self._sites: dict[str, Statistics] = defaultdict(dict)

    def add(self, case: Assessment) -> None:
        sums = self._metrics.measure(case.observation)
        case.row.update(self._metrics.summarise(sums))
        self._patients.add(case.sample.patient_id, sums)
        if site := case.sample.site:
            self._sites[site] = total([self._sites[site], sums])

    def collected(self) -> tuple[dict[str, Statistics], dict[str, Statistics]]:
        return self._patients.patients, self._sites

    def merge(self, collected: tuple[dict[str, Statistics], dict[str, Statistics]]) -> None:
        for own, other in zip(self.collected(), collected, strict=True):
            own.update({name: total([own.get(name, {}), sums]) for name, sums in other.items()})

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        if not self._patients.patients:
            return
        pooled = self._patients.pooled()
        metrics.update(self._metrics.summarise(pooled))
        metrics.update({f"patient_{name}": value for name, value in self._patients.patient_means().items()})
        summary.intervals.update(self._patients.intervals())
        summary.curves.update(self._metrics.curves(pooled))
        for site, sums in self._sites.items():
            summary.sites.setdefault(site, {}).update(self._metrics.summarise(sums))
