"""The one table of an engine's run, and what ties handlers to it."""

from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from ignite.engine import Engine, Events

from uqmed import processes
from uqmed.datasets.cases import failure_text
from uqmed.errors import InputError
from uqmed.files import digest_of, stops_the_run
from uqmed.handlers.backlog import deferred
from uqmed.handlers.base import predicted_samples
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row, assess, error_row
from uqmed.monitoring import Stream
from uqmed.results import EVALUATE, INFER, REPORT_FILE, LiveResults, Results, name_sample
from uqmed.structures.rows import STRUCTURES
from uqmed.summary import Findings, measure, summarise


def model_digest(model: UncertaintyModel) -> str:
    """Of the weights and the calibration. The letter keeps a spreadsheet from taking it for a number."""
    return "m" + digest_of(model.stored().digest, model.calibration.model_dump_json(exclude_none=True))[:11]


@dataclass
class Summary:
    """What a run leaves in ``engine.state.summary``. Only the first process has findings and files."""

    rows: list[Row] = field(default_factory=list)
    findings: Findings | None = None
    files: list[Path] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        return list(self.findings.warnings) if self.findings else []

    @property
    def report(self) -> Path | None:
        return next((path for path in self.files if path.name.endswith(REPORT_FILE)), None)


class Recorder:
    """Measures each of an engine's cases into a row, and at the end summarises the rows of all processes.

    It calls the writers in the order of their names. A case that one refuses becomes an error row.
    """

    def __init__(self, model: UncertaintyModel, scrub: Callable[[str], str] = str) -> None:
        self.model = model
        self.scrub = scrub
        self.writers: list[Writer] = []
        self._results: Results | None = None

    def attach(self, engine: Engine) -> None:
        self._engine, vars(engine)["recorder"] = engine, self
        self.summary = vars(engine.state)["summary"] = Summary()
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish)

    def _start(self, engine: Engine) -> None:
        self.summary = vars(engine.state)["summary"] = Summary()
        self._results = None
        for writer in self.writers:
            writer.reset()
        processes.wait_for_all()  # all have checked the output folder

    @property
    def results(self) -> Results:
        assert self._results is not None
        return self._results

    def open(self, *, labelled: bool, overwrite: bool = False) -> Results | None:
        """The writers' folder, if there are any."""
        if self.writers and self._results is None:
            stage = EVALUATE if labelled else INFER
            self._results = Results(self.writers[0].output_dir, stage, model_digest(self.model))
            self._results.open(replace=overwrite)
        return self._results

    def settings(self, of_evaluator: str) -> str:
        """What a finished case was made with. That includes the writers, since a new one has work to do."""
        return f"{of_evaluator} {[type(writer).__name__ for writer in self.writers]}"

    def add_output(self, engine: Engine) -> None:
        """The cases of an iteration of the user's own engine."""
        for sample, prediction in predicted_samples(engine):
            results, numbered = self.open(labelled=sample.label is not None), f"case-{len(self.summary.rows) + 1:04d}"
            self.add(assess(self.model, name_sample(results, sample, numbered), prediction))

    def add(self, case: Assessment) -> None:
        self.add_row(self.written(case))

    def written(self, case: Assessment) -> Row:
        """The case's row, once the writers have had it."""
        try:
            case.row.update(measure(self.model, case))
            for writer in self.writers:
                writer.add(case)
        except Exception as error:
            if stops_the_run(error):
                raise
            self.fail(case.row, failure_text(error))
        return case.row

    def add_row(self, row: Row) -> None:
        self._complete(row)
        self.summary.rows.append(row)
        if self._results is not None:
            deferred(self._engine, row, partial(self._results.add, dict(row)))  # after the case's maps

    def fail(self, row: Row, message: str) -> None:
        failed = error_row(row["case_id"], row["patient_id"], message)
        row.clear()
        row.update(failed)
        self._complete(row)

    def _complete(self, row: Row) -> None:
        row.update(self._results.origins.get(row["case_id"], {}) if self._results else {})
        texts = ("input", "message", "reason") if row["message"] else ("input",)  # the reason may repeat the message
        row.update({name: self.scrub(row[name]) for name in texts if row.get(name)})
        for unit in row.get(STRUCTURES, ()) if row["message"] else ():
            unit["reason"] = self.scrub(unit["reason"])

    def _finish(self, engine: Engine) -> None:
        summary, results = self.summary, self._results
        summary.rows = [row for rows in processes.gathered(summary.rows) for row in rows]
        if not processes.is_first():
            return
        findings = summarise(self.model, summary.rows + (results.rows_left_unsettled() if results else []))
        engine.state.metrics.update(findings.all_metrics)
        own = findings.all_metrics
        # The files also hold the metrics that the user has attached to the engine.
        numbers = {name: value for name, value in engine.state.metrics.items() if isinstance(value, float)}
        numbers = {name: value for name, value in numbers.items() if name in findings.metrics or name not in own}
        summary.rows, summary.findings = list(findings.rows), replace(findings, metrics=numbers)
        if results is not None:
            results.settle(self._in_stream(summary.rows) if results.stage == INFER else summary.rows, self._conclude)
            summary.files = sorted(path for writer in self.writers for path in writer.write(summary.findings))

    def _in_stream(self, rows: list[Row]) -> list[Row]:
        """So that ``uqmed monitor`` follows daily runs too. The order of a run's files is no order of arrival."""
        earlier = [record.row for record in self.results.records.values()]
        stream = Stream(self.model, earlier, random := np.random.default_rng(len(earlier)))
        added = {index: stream.admit(rows[index]) for index in random.permutation(len(rows))}
        return [row | added[index] for index, row in enumerate(rows)]

    def _conclude(self, row: Row, folder: Path, target: Path) -> None:
        for writer in self.writers:
            writer.conclude(row, folder, target)


class LiveRecorder(Recorder):
    """Takes over an evaluator's writers for a service, in which each case is final at once and no run ends."""

    def __init__(
        self, model: UncertaintyModel, writers: Sequence["Writer"], results: LiveResults, scrub: Callable[[str], str]
    ) -> None:
        super().__init__(model, scrub)
        self.attach(Engine(lambda *_: None))
        for writer in writers:
            writer.attach(self._engine)
            writer.reset()
        self._results = self._live = results

    def start_case(self) -> None:
        self._live.start_case()
        for writer in self.writers:
            writer.reset()

    def add_row(self, row: Row) -> None:
        self._complete(row)
        if row["status"] == "ok":
            self._conclude(row, *[self.results.workspace(row["case_id"])] * 2)
        self.results.add(row)


class CaseHandler:
    """Gives an engine its ``Recorder``, unless it has one."""

    def __init__(self, model: UncertaintyModel) -> None:
        self.model = model

    def attach(self, engine: Engine) -> None:
        if "recorder" not in vars(engine):
            (recorder := Recorder(self.model)).attach(engine)
            engine.add_event_handler(Events.ITERATION_COMPLETED, recorder.add_output)
        self._engine = engine
        self.recorder: Recorder = vars(engine)["recorder"]


class Writer(CaseHandler):
    """Reads each case, and then the findings. All writers of an engine share one output folder."""

    def __init__(self, model: UncertaintyModel, output_dir: str | Path) -> None:
        super().__init__(model)
        self.output_dir = Path(output_dir)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        writers = self.recorder.writers
        if writers and (first := writers[0].output_dir).resolve() != self.output_dir.resolve():
            raise InputError(
                f"One writer has the output_dir {first}, and another {self.output_dir}. "
                "Give them the same, since rows and maps belong together."
            )
        insort(writers, self, key=lambda writer: type(writer).__name__)

    def reset(self) -> None:
        """Before the first case."""

    def add(self, case: Assessment) -> None:
        """In the process that ran the case."""

    def conclude(self, row: Row, folder: Path, target: Path) -> None:
        """Once a case's decision is final: write to ``target`` what has to change of its files in ``folder``."""

    def write(self, findings: Findings) -> list[Path]:
        """After the last case, in the first process. Gives the files that are about the whole run."""
        return []
