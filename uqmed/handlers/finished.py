"""Going on with a batch that was cut off."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from ignite.engine import Engine
from pydantic import JsonValue

from uqmed.data import Case
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.handlers.backlog import deferred
from uqmed.handlers.base import CaseHandler, Summary
from uqmed.handlers.maps import folder_name
from uqmed.handlers.report import ReportWriter
from uqmed.io import source_files
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row
from uqmed.stored import StoredFile

logger = logging.getLogger(__name__)


class _Finished(StoredFile):
    key: str  # of the model, the settings and the input
    files: dict[str, tuple[int, int]]  # the size and time of each that was written
    row: dict[str, JsonValue]
    preview: JsonValue


class SkipFinished(CaseHandler):
    """Has a ``CaseEvaluator`` pass over the cases that are complete for the same model, settings and input.

    Attach it after the writers.

    Args:
        settings: Text that differs wherever settings would change a result.
        report: Gets the pictures of the cases that are passed over.
    """

    def __init__(
        self, model: UncertaintyModel, output_dir: str | Path, settings: str = "", report: ReportWriter | None = None
    ) -> None:
        super().__init__(model)
        self.output_dir = Path(output_dir)
        self.settings = settings
        self.report = report

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.earlier_row = self._earlier_row  # type: ignore[attr-defined]
        self._engine = engine

    def reset(self) -> None:
        self._run = (self.model.stored().digest + self.model.calibration.model_dump_json() + self.settings).encode()
        self._run = hashlib.sha256(self._run).digest()
        self._keys: dict[str, str] = {}  # of the cases under way, from before they were read
        self._skipped = 0

    def _earlier_row(self, case: Case) -> Row | None:
        path = self._record(case.case_id)
        try:
            key = self._keys[case.case_id] = self._key_of(case)
            earlier = _Finished.read(path)
        except (OSError, InputError):
            return None
        if case.problem or earlier.key != key or earlier.files != self._files(case.case_id):
            return None
        row: Row = dict(earlier.row)
        if self.report and isinstance(earlier.preview, dict):
            review, expected = row["decision"] == "review", row["expected_quality"]
            self.report.previews.restore(case.case_id, earlier.preview, review=review, expected_quality=expected)
        self._skipped += 1
        del self._keys[case.case_id]
        return row

    def add(self, case: Assessment) -> None:
        case_id = case.sample.case_id
        preview = self.report.previews.export(case_id) if self.report else None
        key, row = self._keys.pop(case_id, ""), dict(case.row)

        def write() -> None:
            record = _Finished(key=key, files=self._files(case_id), row=row, preview=preview)
            with whole_file(self._record(case_id)) as partial:
                partial.write_text(record.model_dump_json(), encoding="utf-8")

        deferred(self._engine, case.row, write)  # after the case's maps

    def collected(self) -> int:
        return self._skipped

    def merge(self, collected: int) -> None:
        self._skipped += collected

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        if self._skipped:
            logger.info("%d cases were complete from an earlier run and were not computed again.", self._skipped)

    def _record(self, case_id: str) -> Path:
        return self.output_dir / ".finished" / f"{folder_name(case_id)}.json"

    def _key_of(self, case: Case) -> str:
        key = hashlib.sha256(self._run + ascii(replace(case, images=(), labels=(), prediction=None)).encode())
        for source in (*case.images, *filter(None, [case.prediction])):
            for path in source_files(source):
                with path.open("rb") as file:
                    key.update(hashlib.file_digest(file, "sha256").digest())
        return key.hexdigest()

    def _files(self, case_id: str) -> dict[str, tuple[int, int]]:
        folder = self.output_dir / "cases" / folder_name(case_id)
        stats = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("*") if path.is_file()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
