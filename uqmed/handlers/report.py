"""``report.html``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from uqmed.errors import counted
from uqmed.handlers.recorder import Writer
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row
from uqmed.report import Previews, render_report
from uqmed.report.cases import worst_expected
from uqmed.report.places import with_worst_lesions
from uqmed.results import CASES_FILE, REPORT_FILE
from uqmed.stored import StoredFile
from uqmed.summary import Findings


class _Pictures(StoredFile):
    """Kept beside a case's record, so that the page can show the cases of other processes and earlier runs."""

    preview: dict[str, JsonValue]


class ReportWriter(Writer):
    """Writes the findings as one offline page, with ``facts`` on what ran and ``notes`` for the reader.

    Example:
        >>> ReportWriter(model, "results", facts={"Data": "Site A"}, notes=["Split by patient."]).attach(evaluator)
    """

    def __init__(
        self,
        model: UncertaintyModel,
        output_dir: str | Path,
        facts: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(model, output_dir)
        self.facts = facts or {}
        self.notes = notes

    def reset(self) -> None:
        self._drawn = Previews()

    def add(self, case: Assessment) -> None:
        case_id, scan = case.sample.case_id, case.sample.scan
        affine = scan.affine if scan and case.sample.image.ndim == 5 else None
        units = with_worst_lesions(case.row)
        self._drawn.add(case_id, case.observation, case.result.bounds, affine, units=units, **_urgency(case.row))
        if preview := self._drawn.export(case_id):
            _Pictures(preview=preview).write(self.recorder.results.attachment(case_id))
        else:
            self.recorder.results.attachment(case_id).unlink(missing_ok=True)

    def write(self, findings: Findings) -> list[Path]:
        results, previews, notes = self.recorder.results, Previews(), list(self.notes)
        for row in findings.rows:
            if row["status"] == "ok" and (path := results.attachment(row["case_id"])).exists() and path.stat().st_size:
                previews.restore(row["case_id"], _Pictures.read(path).preview, **_urgency(row))
        if others := results.count_beside(findings.rows):
            notes.append(
                f"This report and its figures are about this run's cases alone. {results.path(CASES_FILE).name} "
                f"also holds {counted(others, 'row')} from earlier runs."
            )
        facts = {**findings.facts, **self.facts, "Model digest": results.model}
        page = render_report(replace(findings, facts=facts, notes=notes), previews)
        return [results.rewrite(REPORT_FILE, page, findings.rows)]


def _urgency(row: Row) -> Row:
    return {"review": row["decision"] == "review", "expected_quality": worst_expected(row)}
