"""Passing over the cases that an earlier run has finished."""

import logging
from pathlib import Path

from ignite.engine import Engine
from pydantic import JsonValue

from uqmed.data import Case
from uqmed.handlers.base import Summary
from uqmed.handlers.recorder import Writer
from uqmed.handlers.report import ReportWriter
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row
from uqmed.stored import StoredFile

logger = logging.getLogger(__name__)


class _Pictures(StoredFile):
    preview: dict[str, JsonValue]


class SkipFinished(Writer):
    """Has a ``CaseEvaluator`` pass over the cases that are complete for the same model, settings and input.

    Attach it after the writers.

    Args:
        settings: Text that differs wherever settings would change a result.
        report: Gets the pictures of the cases that are passed over.
    """

    def __init__(
        self, model: UncertaintyModel, output_dir: str | Path, settings: str = "", report: ReportWriter | None = None
    ) -> None:
        super().__init__(model, output_dir)
        self.settings = settings
        self.report = report

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self.recorder.settings = self.settings
        engine.earlier_row = self._earlier_row  # type: ignore[attr-defined]

    def reset(self) -> None:
        self._skipped = 0

    def _earlier_row(self, case: Case) -> Row | None:
        if case.problem or (row := self.recorder.finished_row(case.case_id)) is None:
            return None
        if self.report and (path := self.recorder.results.attachment(case.case_id)).exists() and path.stat().st_size:
            preview, review = _Pictures.read(path).preview, row["decision"] == "review"
            self.report.previews.restore(case.case_id, preview, review=review, expected_quality=row["expected_quality"])
        self._skipped += 1
        return row

    def add(self, case: Assessment) -> None:
        if self.report and (preview := self.report.previews.export(case.sample.case_id)):
            _Pictures(preview=preview).write(self.recorder.results.attachment(case.sample.case_id))

    def collected(self) -> int:
        return self._skipped

    def merge(self, collected: int) -> None:
        self._skipped += collected

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        if self._skipped:
            logger.info("%d cases were complete from an earlier run and were not computed again.", self._skipped)
