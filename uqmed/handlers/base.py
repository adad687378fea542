"""The cases and predictions in the state of an engine of the user's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine
from monai.data import list_data_collate
from monai.utils import convert_to_tensor

from uqmed.datasets.sample import Sample, samples_of
from uqmed.errors import InputError
from uqmed.inferers import CategoricalPrediction, ContinuousPrediction, Prediction

_PREDICTIONS = (ContinuousPrediction, CategoricalPrediction)


def predicted_samples(engine: Engine) -> Iterator[tuple[Sample, Prediction]]:
    for batch, prediction in _batches(engine):
        for index, sample in enumerate(samples_of(batch)):
            yield sample, prediction.case(index)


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
