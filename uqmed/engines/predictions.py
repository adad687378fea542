"""Running the network on several small cases at once."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from uqmed.datasets.sample import Sample
from uqmed.inferers import AsStoredInferer, Prediction
from uqmed.model import UncertaintyModel

SMALL_BATCH = 2**18  # voxels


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
