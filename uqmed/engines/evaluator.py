"""An evaluator that takes whole cases, one at a time."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from monai.engines import Evaluator, IterationEvents

from uqmed.data import Case
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text, read_ahead
from uqmed.datasets.sample import Sample
from uqmed.handlers.backlog import Backlog
from uqmed.handlers.base import Summary, summary_of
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
        self.backlog = Backlog()
        handlers = [self.backlog, *(handler for handler in val_handlers if handler is not None)]
        super().__init__(model.device, range(len(dataset)), val_handlers=handlers, decollate=False)

    @property
    def summary(self) -> Summary:
        return summary_of(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._upcoming = read_ahead(map(self._reader, self.data_loader))
        with closing(self.backlog), closing(self._upcoming):
            super().run(global_epoch)

    def _reader(self, index: int) -> Callable[[], Row | Sample | Unreadable]:
        row = self.earlier_row(self.dataset.data[index])
        return partial(self.dataset.__getitem__, index) if row is None else row.copy

    def _iteration(self, engine: "CaseEvaluator", batchdata: Any) -> dict[str, Any]:
        engine.state.output = {"cases": []}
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
