"""``report.html``."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from uqmed.data.wording import counted
from uqmed.handlers.base import Summary
from uqmed.handlers.recorder import Writer
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment
from uqmed.report import Findings, Previews, write_report
from uqmed.results.folder import CASES_FILE, REPORT_FILE


class ReportWriter(Writer):
    """Writes what the handlers before it have found as one offline page.

    Args:
        facts: What ran on what.
        notes: What else a reader should know, such as how the data was split.
    """

    def __init__(
        self,
        model: UncertaintyModel,
        output_dir: str | Path,
        facts: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(model, output_dir)
        self.path = self.output_dir / REPORT_FILE
        self.facts = facts or {}
        self.notes = notes
        self.findings: Findings | None = None

    def reset(self) -> None:
        self.previews = Previews()
        self._used = dict.fromkeys(self.model.manifest.calibrated_on, "calibrated")
        self._used |= dict.fromkeys(self.model.manifest.fitted_on, "fitted")
        self._reused = Counter[str]()

    def add(self, case: Assessment) -> None:
        scan, row = case.sample.scan, case.row
        is_volume = case.sample.image.ndim == 5
        self.previews.add(
            row["case_id"],
            case.observation,
            case.result.bounds,
            scan.affine if scan and is_volume else None,
            review=row["decision"] == "review",
            expected_quality=row["expected_quality"],
        )
        if case.sample.label is not None and case.sample.content in self._used:
            self._reused[self._used[case.sample.content]] += 1

    def collected(self) -> tuple[Previews, Counter[str]]:
        return self.previews, self._reused

    def merge(self, collected: tuple[Previews, Counter[str]]) -> None:
        self.previews.merge(collected[0])
        self._reused += collected[1]

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        thresholds, task = self.model.calibration.thresholds, self.model.task
        summary.warnings += [
            f"The model was {how} on {count:,} of these cases, so the observed figures flatter it."
            for how, count in self._reused.items()
        ]
        summary.warnings += dict.fromkeys(row["message"] for row in summary.good_rows if row["message"])
        summary.warnings += thresholds.warnings if thresholds else []
        results, notes = self.recorder.results, list(self.notes)
        if others := results.count_beside(summary.rows):
            notes.append(
                f"This report and its figures are about this run's cases alone. {results.path(CASES_FILE).name} "
                f"also holds {counted(others, 'row')} from earlier runs."
            )
        self.findings = Findings(
            stage="evaluate" if summary.has_labels else "infer",
            facts={"Task": task.name, "Method": self.model.inferer.name, **self.facts, "Model digest": results.model},
            quality_name=task.quality_name,
            rows=summary.rows,
            warnings=summary.warnings,
            notes=notes,
            promises=summary.promises,
            triage=thresholds.triage if thresholds else None,
            origin=thresholds.origin if thresholds else "",
            batch_shift=summary.batch_shift,
            headline=[name for name in task.headline if name in metrics],
            metrics={name: value for name, value in metrics.items() if isinstance(value, float)},
            intervals=summary.intervals,
            sites=summary.sites,
            curves=summary.curves,
        )
        with results.rewriting(REPORT_FILE, summary.rows) as self.path:
            write_report(self.path, self.findings, self.previews)
