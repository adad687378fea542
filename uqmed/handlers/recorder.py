"""What ties an engine's writers to their output folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ignite.engine import Engine, Events

from uqmed import processes
from uqmed.data import Case
from uqmed.data.identity import Identities
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.files import digest_of
from uqmed.handlers.backlog import deferred
from uqmed.handlers.base import CaseHandler, summary_of
from uqmed.model import UncertaintyModel
from uqmed.progress import tracked
from uqmed.results import EVALUATE, INFER, Input, Results, Row


def model_digest(model: UncertaintyModel) -> str:
    """Of the weights and the calibration. The letter keeps a spreadsheet from taking it for a number."""
    return "m" + digest_of(model.stored().digest, model.calibration.model_dump_json(exclude_none=True))[:11]


class Recorder:
    """Gives an engine's cases their ids, and stores each row once all handlers have seen its case."""

    def __init__(self, engine: Engine, model: UncertaintyModel, output_dir: Path) -> None:
        self.output_dir = output_dir
        self.scrub: Callable[[str], str] = str
        self.settings = ""  # text that differs wherever settings would change a result
        self._engine, self._model = engine, model
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset)

    def _reset(self) -> None:
        self._results: Results | None = None
        self._keys: dict[str, str] = {}
        self._origins: dict[str, Row] = {}
        self._stored: set[str] = set()
        self._rows_seen, self._is_settled = 0, False
        # Added only now, so that they come after all other handlers.
        if not self._engine.has_event_handler(self._store):
            self._engine.add_event_handler(Events.ITERATION_COMPLETED, self._store)
            self._engine.add_event_handler(Events.EPOCH_COMPLETED, self.settle)

    @property
    def results(self) -> Results:
        return self._opened(labelled=False)

    def _opened(self, *, labelled: bool) -> Results:
        if self._results is None:
            results = Results(self.output_dir, EVALUATE if labelled else INFER, model_digest(self._model))
            with processes.first_before_others():
                if processes.is_first():
                    results.open()
            results.load()
            self._results = results
        return self._results

    def name_cases(self, cases: Sequence[Case], *, labelled: bool) -> list[Case]:
        """The cases under the ids that they have in this folder."""
        results, identities = self._opened(labelled=labelled), Identities()
        own = [identities.of(case) for case in tracked(processes.share(cases), "Recognising the inputs")]
        found = [pair for part in processes.gathered(own) for pair in part]
        inputs = [
            Input(name=case.case_id, identity=identity, place=place)
            for case, (identity, place) in zip(cases, found, strict=True)
        ]
        names_patient = [case.person is None and case.patient_id == case.case_id for case in cases]
        case_ids = results.name(inputs, names_patient)
        patients = {case.case_id: new for case, new, names in zip(cases, case_ids, names_patient, strict=True) if names}
        named = []
        for case, case_id, one in zip(cases, case_ids, inputs, strict=True):
            patient_id, earlier = patients.get(case.patient_id, case.patient_id), results.ids.earlier_patient(case_id)
            if earlier and is_pseudonym(earlier) and is_pseudonym(patient_id):  # pseudonyms.json may have been lost
                patient_id = earlier
            self._keys[case_id] = digest_of(self.settings, one.identity, patient_id, case.site, case.group)
            if case_id != case.case_id:
                path = case.images[0] if isinstance(case.images[0], Path) and not is_pseudonym(case.case_id) else ""
                self._origins[case_id] = {"listed_as": case.case_id, "input": path and self.scrub(str(path))}
            named.append(replace(case, case_id=case_id, patient_id=patient_id))
        return named

    def name_sample(self, sample: Sample, fallback: str) -> Sample:
        """For an engine that shows its cases one by one. ``fallback`` is the name of one that has none."""
        given = None if sample.case_id == sample.content else sample.case_id
        one = Input(name=given or fallback, identity=digest_of(sample.content, given))
        names_patient = sample.patient_id == given
        (case_id,) = self._opened(labelled=sample.label is not None).name([one], [names_patient])
        if given and case_id != given:
            self._origins[case_id] = {"listed_as": given}
        return replace(sample, case_id=case_id, patient_id=case_id if names_patient else sample.patient_id)

    def finished_row(self, case_id: str) -> Row | None:
        if (row := self.results.finished_row(case_id, self._keys[case_id])) is not None:
            self._stored.add(case_id)
        return row

    def _store(self) -> None:
        rows = summary_of(self._engine).rows
        for row in rows[self._rows_seen :]:
            if row["case_id"] not in self._stored:
                self._complete(row)
                deferred(self._engine, row, partial(self._add, dict(row)))  # after the case's maps
        self._rows_seen = len(rows)

    def _add(self, row: Row) -> None:
        self.results.add(row, self._keys.get(row["case_id"], ""))
        if processes.is_first():
            self.results.publish_if_due()

    def _complete(self, row: Row) -> None:
        if row["message"]:  # which the reason may repeat
            row.update(message=self.scrub(row["message"]), reason=self.scrub(row["reason"]))
        if row["case_id"] not in self._stored:
            row.update(self._origins.get(row["case_id"], {}))

    def settle(self) -> None:
        """Store the rows as the test of the batch has left them."""
        if processes.is_first() and not self._is_settled:
            rows, self._is_settled = summary_of(self._engine).rows, True
            for row in rows:
                if not row.get("_settled"):
                    self._complete(row)
            self.results.settle(rows)


class Writer(CaseHandler):
    """A handler with an output folder, which all writers of an engine share."""

    def __init__(self, model: UncertaintyModel, output_dir: str | Path) -> None:
        super().__init__(model)
        self.output_dir = Path(output_dir)

    def attach(self, engine: Engine) -> None:
        if vars(engine).get("recorder") is None:
            vars(engine)["recorder"] = Recorder(engine, self.model, self.output_dir)
        self.recorder: Recorder = vars(engine)["recorder"]
        if self.recorder.output_dir.resolve() != self.output_dir.resolve():
            raise InputError(
                f"One writer has the output_dir {self.recorder.output_dir}, and another {self.output_dir}. "
                "Give them the same, since rows and maps belong together."
            )
        self._engine = engine
        super().attach(engine)
