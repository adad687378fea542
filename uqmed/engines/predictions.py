"""Running the network less often for many cases."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from uqmed.datasets.sample import Sample
from uqmed.inferers import AsStoredInferer, Prediction
from uqmed.model import UncertaintyModel

SMALL_BATCH = 2**18  # voxels

# Little beside what a job needs anyway, so that its memory hardly grows with the cases.
_BYTES_KEPT = 2**27
_BYTES_A_VOXEL = 16


def batches_of(samples: Iterable[Any], voxels: int) -> Iterator[list[Any]]:
    """Runs of samples of one shape, of up to so many voxels. Anything else, and a larger sample, stands alone."""
    batch: list[Sample] = []
    for sample in samples:
        if batch and (not isinstance(sample, Sample) or sample.inputs.shape != batch[0].inputs.shape):
            yield batch
            batch = []
        batch.append(sample)
        if not isinstance(sample, Sample) or (len(batch) + 1) * sample.inputs.numel() > voxels:
            yield batch
            batch = []
    if batch:
        yield batch


def predict_together(model: UncertaintyModel, batch: list[Sample]) -> list[Prediction]:
    if isinstance(model.inferer, AsStoredInferer):
        return [model.inferer.of_stored(sample.outputs) for sample in batch if sample.outputs]
    prediction = model.inferer(model.for_inferer(torch.cat([sample.inputs for sample in batch])), model.network)
    return [prediction.case(index) for index in range(len(batch))]


class KeptPredictions:
    """Keeps unscaled predictions, while there is room, so that the network runs once on a validation case."""

    def __init__(self, model: UncertaintyModel) -> None:
        self.model = model
        self._kept: dict[tuple[str, str], Prediction] = {}
        self._room = _BYTES_KEPT

    def __contains__(self, sample: Sample) -> bool:
        return (sample.case_id, sample.content) in self._kept

    def keep(self, sample: Sample, prediction: Prediction | None) -> Prediction | None:
        if self._room < _BYTES_A_VOXEL * sample.inputs.numel() or not self.model.inferer.runs_network:
            return prediction
        if prediction is None:
            (prediction,) = predict_together(self.model, [sample])
        self._room -= sum(part.nbytes for part in prediction.values() if torch.is_tensor(part))
        self._kept[sample.case_id, sample.content] = prediction
        return prediction

    def scaled(self, sample: Sample) -> Prediction | None:
        prediction, inferer = self._kept.pop((sample.case_id, sample.content), None), self.model.inferer
        return None if prediction is None else prediction.scaled(inferer.scale, inferer.power)
