"""One case's way to its row, through the bundle's own reader, model and writers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from uqmed.datasets.cases import CaseSet, Unreadable, failure_text, is_large
from uqmed.engines import CaseEvaluator
from uqmed.handlers.recorder import LiveRecorder, model_digest
from uqmed.io import DicomSeries
from uqmed.model.assessment import assess_observed, error_row
from uqmed.model.observing import observe
from uqmed.monitoring import Stream
from uqmed.monitoring.stream import now
from uqmed.results import LiveResults, inferred_rows, name_cases
from uqmed.results.records import ARRIVAL, AUDIT
from uqmed.service.audit_inputs import keep_inputs
from uqmed.service.candidate import Candidate
from uqmed.service.ledger import Entry
from uqmed.service.notes import Notes
from uqmed.structures.rows import Row, objected
from uqmed.workflow import Job

_ALL_DRAWN = 100  # patients after an alarm, who go to review anyway and are needed to recalibrate
_RETRACTED = "More files of this case have arrived. Its result is withdrawn, and is made anew once they are complete."
_VOID = "so the guarantees are void. Recalibrate on recent patients; uqmed monitor says more."
_DRIFT = f"New patients have drifted away from the calibration data, {_VOID}"
_BROKEN = f"The audit has shown a promise to be broken, {_VOID}"


def unseeded() -> np.random.Generator:
    """So that nobody knows beforehand who will be audited."""
    return np.random.default_rng()


class Outcome(NamedTuple):
    row: Row
    voxels: str = ""  # a hash of its image
    is_new: bool = True


class Worker:
    def __init__(self, job: Job, audit_rate: float) -> None:
        self.job, self._audit_rate = job, audit_rate
        self.model = job.ready_model()
        evaluator: CaseEvaluator = job.get("evaluator")
        self._reader, self._settings = evaluator.dataset.reader, evaluator.settings
        self.results = LiveResults(job.output_dir, model_digest(self.model))
        self._recorder = LiveRecorder(self.model, evaluator.recorder.writers, self.results, job.scrub)
        self.results.open(replace=job.settings.overwrite)
        self.notes = Notes(job.output_dir)
        self._random = unseeded()
        self.stream = Stream(self.model, inferred_rows(job.output_dir), self._random)

    @torch.no_grad()
    def run(self, candidate: Candidate, earlier: Sequence[Entry], may_write: Callable[[Row], bool]) -> Outcome | None:
        """None if its row may not be written. ``earlier`` are the cases that it may be a repeat of."""
        results, recorder = self.results, self._recorder
        recorder.start_case()
        (case,) = name_cases(results, [candidate.case], recorder.settings(self._settings))
        before = results.record(case.case_id)
        if before and before.is_ok and (case.problem or (before.settled and results.finished_row(case.case_id))):
            return Outcome(before.row, is_new=False)
        sample, voxels = CaseSet([case], self._reader, labelled=False)[0], ""
        if isinstance(sample, Unreadable):
            row = error_row(case.case_id, case.patient_id, sample.message)
        elif not before and (same := self._sent_before(candidate, sample.content, earlier)):
            return Outcome(same, is_new=False)
        else:
            sample, voxels = replace(sample, doubts=(*sample.doubts, *filter(None, [candidate.doubt]))), sample.content
            try:
                observed = observe(self.model, sample)
                sample = sample.without_inputs() if is_large(sample) else sample
                assessment = assess_observed(self.model, sample, *observed)
            except Exception as error:
                row = error_row(case.case_id, case.patient_id, failure_text(error))
            else:
                row = recorder.written(assessment)
        if not may_write(row):
            return None
        row |= {"arrived": now(), "audit": 0}
        if row["status"] == "ok":
            row = self._monitored(row, candidate, voxels, before.row if before else {})
        elif before:
            row["audit"] = before.row.get("audit", 0)
        recorder.add_row(row)
        final = results.records[case.case_id].row
        return Outcome(final, voxels, is_new=final["status"] == row["status"])

    def _sent_before(self, candidate: Candidate, voxels: str, earlier: Sequence[Entry]) -> Row | None:
        """An archive that sends a series again may change its files' bytes."""
        if not isinstance(candidate.case.images[0], DicomSeries):
            return None
        prediction = candidate.contents[1:] if candidate.case.prediction else []
        same = (one.case_id for one in earlier if one.is_ok and (one.voxels, one.contents[1:]) == (voxels, prediction))
        return next(filter(None, map(self.row, same)), None)

    def _monitored(self, row: Row, candidate: Candidate, voxels: str, before: Row) -> Row:
        """With its place in the stream of patients, its draw for the audit, and any alarm."""
        row |= {} if candidate.is_incomplete else self.stream.admit(row, voxels)
        drift, audit = self.stream.alarm, self.notes.audit_alarm
        if ARRIVAL in row:
            first = min(filter(None, [drift, audit.arrivals if audit else None]), default=None)
            is_needed = first is not None and self.stream.patients < first + _ALL_DRAWN
            row["audit"] = int(self._random.random() < (1 if is_needed and self._audit_rate else self._audit_rate))
        else:
            row["audit"] = before.get("audit", 0)
        if row["audit"]:
            row[AUDIT] = keep_inputs(candidate.case, self.results.workspace(row["case_id"]), self.model.task.structures)
        for cause in filter(None, [drift and _DRIFT, audit and _BROKEN]):
            row = objected(row, str(cause)) | {"guarantee": "void", "message": f"{row['message']} {cause}".strip()}
        return row

    def row(self, case_id: str) -> Row | None:
        """None for a case of an earlier model."""
        record = self.results.record(case_id)
        return record.row if record else None

    def retract(self, row: Row) -> None:
        self.results.start_case()
        self.results.retract(row["case_id"], error_row(row["case_id"], row["patient_id"], _RETRACTED))

    def withdraw(self, case_id: str) -> None:
        self.results.start_case()
        self.results.withdraw(case_id)
