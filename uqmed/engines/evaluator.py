"""An evaluator that takes whole cases, one at a time."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator, IterationEvents

from uqmed import processes
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text, read_ahead
from uqmed.datasets.sample import Sample
from uqmed.handlers.backlog import Backlog
from uqmed.handlers.recorder import Recorder, Summary
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import assess, error_row
from uqmed.results import name_cases

logger = logging.getLogger(__name__)


class CaseEvaluator(Evaluator):
    """Predicts, decides and measures each case on its own grid, and gives its writers the cases and the findings.

    A case that cannot be read or run gets an error row, and the others go on. While the network runs on one case,
    a thread reads the next and another writes the last one's maps. Large volumes are taken one after the other.
    Without labels, it passes over the cases that the writers' folder holds for the same model, settings and input.

    Args:
        scrub: Takes identifiers out of a message.
        settings: Text that differs wherever settings would change a result.
        overwrite: Whether another model's results move to ``earlier/``, where they would stop a run without labels.

    Example:
        >>> evaluator = CaseEvaluator(model, CaseSet(cases, reader), [TableWriter(model, "results")])
        >>> evaluator.run()
        >>> evaluator.state.metrics["dice"], evaluator.summary.files
    """

    def __init__(
        self,
        model: UncertaintyModel,
        dataset: CaseSet,
        val_handlers: Sequence[Any] = (),
        *,
        scrub: Callable[[str], str] = str,
        settings: str = "",
        overwrite: bool = False,
    ) -> None:
        self.model, self.dataset, self.settings, self.overwrite = model, dataset, settings, overwrite
        self.recorder = Recorder(model, scrub)
        self.backlog = Backlog(self.recorder.fail)
        self._own = processes.share(range(len(dataset)))
        handlers = [self.backlog, self.recorder, *(handler for handler in val_handlers if handler is not None)]
        # A process without cases takes one idle step, since MONAI would not run its handlers.
        steps = self._own or range(min(len(dataset), 1))
        super().__init__(model.device, steps, val_handlers=handlers, decollate=False)
        self.add_event_handler(Events.EPOCH_STARTED, self._name_cases)

    @property
    def summary(self) -> Summary:
        return self.recorder.summary

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._named, self._finished = copy(self.dataset), dict[int, dict[str, Any]]()
        # Nothing is read before the first iteration, when the cases have their names.
        self._upcoming = read_ahead(partial(self._named.__getitem__, i) for i in self._own if i not in self._finished)
        with closing(self.backlog), closing(self._upcoming):
            super().run(global_epoch)

    def _name_cases(self) -> None:
        if (results := self.recorder.open(labelled=self.dataset.labelled, overwrite=self.overwrite)) is None:
            return
        writers = [type(writer).__name__ for writer in self.recorder.writers]  # a new one has work to do
        self._named.data = name_cases(results, self.dataset.data, f"{self.settings} {writers}")
        for index, case in enumerate(() if self.dataset.labelled else self._named.data):
            if not case.problem and (row := results.finished_row(case.case_id)):
                self._finished[index] = row
        if self._finished:
            logger.info("%d cases were complete from an earlier run and were not computed again.", len(self._finished))

    def _iteration(self, engine: "CaseEvaluator", index: Any) -> dict[str, Any]:
        engine.state.output = {}
        if index in self._own and index in self._finished:
            self.summary.rows.append(self._finished[index])
        elif index in self._own:
            self._run_case(next(self._upcoming))
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _run_case(self, sample: Sample | Unreadable) -> None:
        if isinstance(sample, Unreadable):
            return self.recorder.add_row(error_row(sample.case_id, sample.patient_id, sample.message))
        try:
            case = assess(self.model, sample)
        except Exception as error:
            return self.recorder.add_row(error_row(sample.case_id, sample.patient_id, failure_text(error)))
        observation = case.observation
        self.state.output.update(image=observation.image, label=observation.label, pred=observation.prediction)
        return self.recorder.add(case)
