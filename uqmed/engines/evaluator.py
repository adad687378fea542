"""An evaluator that takes whole cases, one at a time."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator, IterationEvents

from uqmed import processes
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text, is_large, read_ahead
from uqmed.datasets.sample import Sample
from uqmed.engines.workers import in_workers, workers_for
from uqmed.errors import listed
from uqmed.handlers.backlog import Backlog
from uqmed.handlers.recorder import Recorder, Summary
from uqmed.memory import return_free_memory
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row, assess_observed, error_row
from uqmed.model.observing import observe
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
        num_workers: The processes that share the cases, for stored predictions.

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
        num_workers: int = 0,
    ) -> None:
        self.model, self.dataset, self.settings, self.overwrite = model, dataset, settings, overwrite
        self.num_workers = num_workers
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
        self._steps = self._run_cases()
        with closing(self.backlog), closing(self._steps):
            super().run(global_epoch)

    def _name_cases(self) -> None:
        if (results := self.recorder.open(labelled=self.dataset.labelled, overwrite=self.overwrite)) is None:
            return
        self._named.data = name_cases(results, self.dataset.data, self.recorder.settings(self.settings))
        if renamed := [case_id for case_id in results.origins if results.record(case_id) is None]:
            pairs = listed(f"{results.origins[case_id]['listed_as']} is now {case_id}" for case_id in renamed)
            logger.warning(
                "Other or earlier files have these ids in the output folder, and keep their rows: %s.", pairs
            )
        for index, case in enumerate(() if self.dataset.labelled else self._named.data):
            if not case.problem and (row := results.finished_row(case.case_id)):
                self._finished[index] = row
        if self._finished:
            were = "1 case was" if len(self._finished) == 1 else f"{len(self._finished):,} cases were"
            logger.info("%s complete from an earlier run, and not computed again.", were)

    def _iteration(self, engine: "CaseEvaluator", index: Any) -> dict[str, Any]:
        engine.state.output = {}
        if index in self._own and index in self._finished:
            self.summary.rows.append(self._finished[index])
        elif index in self._own:
            next(self._steps)
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _run_cases(self) -> Generator[None, None, None]:
        """One for each step. Nothing is read before the first, when the cases have their names."""
        indices = [index for index in self._own if index not in self._finished]
        if count := workers_for(self.model, self.num_workers, len(indices)):
            for row in in_workers(self._row_in_worker, indices, count):
                self.summary.rows.append(row)
                yield
            return
        with closing(read_ahead(partial(self._named.__getitem__, index) for index in indices)) as upcoming:
            for _ in indices:
                self._run_case(next(upcoming))
                yield

    def _row_in_worker(self, index: int) -> Row:
        """As under ``torchrun``, its files wait for the first process to publish them."""
        processes.become_helper()
        self._run_case(self._named[index])
        self.backlog.wait()
        self.state.output = {}
        return self.summary.rows.pop()

    def _run_case(self, sample: Sample | Unreadable) -> None:
        if isinstance(sample, Unreadable):
            return self.recorder.add_row(error_row(sample.case_id, sample.patient_id, sample.message))
        try:
            observed = observe(self.model, sample)
            if is_large(sample):
                sample = sample.without_inputs()
            case = assess_observed(self.model, sample, *observed)
        except Exception as error:
            return self.recorder.add_row(error_row(sample.case_id, sample.patient_id, failure_text(error)))
        if is_large(sample):
            return_free_memory()
        observation = case.observation
        self.state.output.update(image=observation.image, label=observation.label, pred=observation.prediction)
        return self.recorder.add(case)
