"""What the handlers of cases share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.data import list_data_collate
from monai.utils import convert_to_tensor

from uqmed import processes
from uqmed.calibration.shift import BatchShift
from uqmed.datasets.cases import failure_text
from uqmed.datasets.sample import samples_of
from uqmed.errors import InputError
from uqmed.files import WriteError
from uqmed.inferers import CategoricalPrediction, ContinuousPrediction, Prediction
from uqmed.metrics.statistics import Curve
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row, assess, error_row
from uqmed.report.content import Interval, Promise

_PREDICTIONS = (ContinuousPrediction, CategoricalPrediction)


@dataclass
class Summary:
    """What one run of an engine has found beside ``engine.state.metrics``."""

    rows: list[Row] = field(default_factory=list)
    intervals: dict[str, Interval] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    sites: dict[str, dict[str, float]] = field(default_factory=dict)
    promises: list[Promise] = field(default_factory=list)
    batch_shift: BatchShift | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def good_rows(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == "ok"]

    @property
    def has_labels(self) -> bool:
        return any("quality" in row for row in self.rows)

    def table(self) -> pd.DataFrame:
        """The good rows, without the columns that no case has a value in."""
        return pd.DataFrame(self.good_rows).dropna(axis=1, how="all")


def summary_of(engine: Engine) -> Summary:
    """The engine's summary, which starts anew with each epoch."""
    state: Any = engine.state
    if not hasattr(state, "summary"):
        state.summary = Summary()
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(engine.state, "summary", Summary()))
    return state.summary


class CaseHandler:
    """Sees each case's ``Assessment`` and then the end of the run. A case that it refuses becomes an error row.

    Where processes share the cases, the first merges what the others have ``collected``, and alone finishes.
    """

    def __init__(self, model: UncertaintyModel) -> None:
        self.model = model

    def attach(self, engine: Engine) -> None:
        summary_of(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.reset())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._iteration)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._complete)

    def reset(self) -> None:
        pass

    def add(self, case: Assessment) -> None:
        pass

    def collected(self) -> Any:
        return None

    def merge(self, collected: Any) -> None:
        pass

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        pass

    def _complete(self, engine: Engine) -> None:
        _, *others = processes.gathered(self.collected())
        if processes.is_first():
            for collected in others:
                self.merge(collected)
            self.finish(summary_of(engine), engine.state.metrics)

    def _iteration(self, engine: Engine) -> None:
        for case in _assessments(engine, self.model):
            try:
                if case.row["status"] == "ok":
                    self.add(case)
            except WriteError:
                raise
            except Exception as error:
                case.row.clear()
                case.row.update(error_row(case.sample.case_id, case.sample.patient_id, failure_text(error)))


def _assessments(engine: Engine, model: UncertaintyModel) -> list[Assessment]:
    """Those of this iteration. For an engine of the user's they are made once, and kept in its output."""
    output: Any = engine.state.output
    store = output[0] if isinstance(output, list) else output
    if "cases" not in store:
        rows = summary_of(engine).rows
        store["cases"] = []
        for batch, prediction in _batches(engine):
            for index, sample in enumerate(samples_of(batch)):
                numbered = f"case-{len(rows) + 1:04d}"
                if recorder := getattr(engine, "recorder", None):
                    sample = recorder.name_sample(sample, numbered)
                elif sample.case_id == sample.content:
                    sample = replace(sample, case_id=numbered)
                store["cases"].append(assess(model, sample, prediction.case(index)))
                rows.append(store["cases"][-1].row)
    return store["cases"]


def _batches(engine: Engine) -> Iterator[tuple[Any, Prediction]]:
    """Each batch with its prediction. Decollated cases become batches of one."""
    batch: Any = engine.state.batch
    output: Any = engine.state.output
    if not isinstance(output, list):
        yield batch, _typed(output["pred"])
        return
    for index, case in enumerate(output):
        named = isinstance(batch, list) and isinstance(batch[index], Mapping)
        known = {**(batch[index] if named else {}), "image": case["image"], "label": case.get("label")}
        wanted = ("image", "label", "case_id", "patient_id", "site", "group")
        yield (
            list_data_collate([{key: known[key] for key in wanted if known.get(key) is not None}]),
            _typed(case["pred"]),
        )


def _typed(prediction: Any) -> Prediction:
    if isinstance(prediction, Prediction):
        return prediction
    for kind in _PREDICTIONS if isinstance(prediction, Mapping) else ():
        if prediction.keys() == kind.__dataclass_fields__.keys():
            return kind(**{name: _batched(part, prediction["features"].device) for name, part in prediction.items()})
    raise InputError("The engine's output holds no uqmed prediction. Pass inferer=model.inferer to the engine.")


def _batched(part: Any, device: torch.device) -> Any:
    """Decollating turns a case's one number into a float."""
    is_numeric = isinstance(part, torch.Tensor | float)
    return convert_to_tensor(part, device=device, track_meta=False)[None] if is_numeric else part
