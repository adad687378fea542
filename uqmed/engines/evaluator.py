"""An evaluator that takes whole cases, one at a time."""

from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator, IterationEvents

from uqmed import processes
from uqmed.data import Case
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text, read_ahead
from uqmed.datasets.sample import Sample
from uqmed.handlers.backlog import Backlog
from uqmed.handlers.base import Summary, summary_of
from uqmed.handlers.recorder import Recorder
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row, assess, error_row


class CaseEvaluator(Evaluator):
    """Gives its handlers each case's prediction, bounds and decision, on the case's own grid.

    A case that cannot be read or run gets an error row, and the others go on. While the network runs on one case,
    a thread reads the next and another writes the last one's maps. Large volumes are taken one after the other.
    """

    def __init__(self, model: UncertaintyModel, dataset: CaseSet, val_handlers: Sequence[Any] = ()) -> None:
        self.model = model
        self.dataset = dataset
        self.earlier_row: Callable[[Case], Row | None] = lambda case: None
        self.recorder: Recorder | None = None  # which the first writer sets
        self.backlog = Backlog()
        self._own = processes.share(range(len(dataset)))
        handlers = [self.backlog, _AllRows(), *(handler for handler in val_handlers if handler is not None)]
        # A process without cases takes one idle step, since MONAI would not run its handlers.
        steps = self._own or range(min(len(dataset), 1))
        super().__init__(model.device, steps, val_handlers=handlers, decollate=False)
        self.add_event_handler(Events.EPOCH_STARTED, processes.wait_for_all)  # all have checked the output folder
        self.add_event_handler(Events.EPOCH_STARTED, self._name_cases)

    @property
    def summary(self) -> Summary:
        return summary_of(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._upcoming = read_ahead(map(self._reader, self._own))
        with closing(self.backlog), closing(self._upcoming):
            super().run(global_epoch)

    def _name_cases(self) -> None:
        self._named = copy(self.dataset)
        if self.recorder is not None:
            self._named.data = self.recorder.name_cases(self.dataset.data, labelled=self.dataset.labelled)

    def _reader(self, index: int) -> Callable[[], Row | Sample | Unreadable]:
        row = self.earlier_row(self._named.data[index])
        return partial(self._named.__getitem__, index) if row is None else row.copy

    def _iteration(self, engine: "CaseEvaluator", batchdata: Any) -> dict[str, Any]:
        engine.state.output = {"cases": []}
        if not self._own:
            return engine.state.output
        found = next(self._upcoming)
        self.summary.rows.append(found if isinstance(found, dict) else self._run_case(found, engine.state.output))
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _run_case(self, sample: Sample | Unreadable, output: dict[str, Any]) -> Row:
        if isinstance(sample, Unreadable):
            return error_row(sample.case_id, sample.patient_id, sample.message)
        try:
            case = assess(self.model, sample)
        except Exception as error:
            return error_row(sample.case_id, sample.patient_id, failure_text(error))
        observation = case.observation
        output.update(cases=[case], image=observation.image, label=observation.label, pred=observation.prediction)
        return case.row


class _AllRows:
    """Gives the later handlers every process's rows, in the order of the cases."""

    def attach(self, engine: CaseEvaluator) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._gather)

    def _gather(self, engine: CaseEvaluator) -> None:
        summary = summary_of(engine)
        summary.rows = [row for rows in processes.gathered(summary.rows) for row in rows]
        # A run that was cut off leaves cases that no batch was tested with. An evaluation's would enter the metrics.
        if engine.recorder is not None and not engine.dataset.labelled:
            summary.rows += engine.recorder.results.rows_left_unsettled()
