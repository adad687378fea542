"""A segmentation's NLL at each temperature, from its crops."""

from collections.abc import Sequence

import numpy as np
import torch

from uqmed.calibration.scales import MAX_VOXELS, nll_by_temperature
from uqmed.inferers.crops import ABSENT, Crop
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.categorical import known_voxels, true_classes
from uqmed.metrics.observation import Observation

_RIVALS = 8  # the likeliest classes beside the true one; the others add nothing that a temperature could change


def by_temperature(observation: Observation[SegmentationPrediction], logits: Sequence[Crop]) -> np.ndarray:
    known = known_voxels(observation)
    if observation.prediction.is_softmax:
        return _of_classes(logits, true_classes(observation), known)
    sums = [nll_by_temperature(torch.zeros(1, 1, 0), torch.zeros(1, 1, 0, dtype=torch.bool), False)]
    for crop, truth in zip(logits, observation.annotation.masks, strict=True):
        if truth is not None:
            values, true = crop.values, Crop.of(truth, crop.size).within(crop.box).to(crop.values.device)
            if known is not None:
                values, true = (maps[known[:, :, *crop.box]][None, None] for maps in (values, true))
            sums.append(nll_by_temperature(values, true, False, max(MAX_VOXELS // len(logits), 2**13)))
    return np.sum(sums, axis=0)


def _of_classes(crops: Sequence[Crop], truth: torch.Tensor, known: torch.Tensor | None) -> np.ndarray:
    step = (truth.numel() // MAX_VOXELS) | 1
    flat = torch.arange(0, truth.numel(), step, device=truth.device)
    flat = flat if known is None else flat[known.flatten()[flat]]
    places = torch.stack(torch.unravel_index(flat, truth.shape[2:]), dim=1)
    logits = crops[0].values.new_full((len(crops) + 1, len(flat)), ABSENT, dtype=torch.float32)
    logits[0] = 0
    for row, crop in zip(logits[1:], crops, strict=True):
        own = places - places.new_tensor([span.start for span in crop.box])
        is_inside = ((own >= 0) & (own < places.new_tensor(crop.values.shape[2:]))).all(1)
        row.fill_(crop.outside)[is_inside] = crop.values[0, 0][tuple(own[is_inside].T)].float()
    true = truth.flatten()[flat].long()[None]
    rivals = logits.scatter(0, true, -torch.inf).topk(min(len(crops), _RIVALS), dim=0).values
    # With the true class in the background's place.
    ordered = torch.cat([logits.gather(0, true), rivals])[None]
    return step * nll_by_temperature(ordered, torch.zeros_like(ordered[:, 1:], dtype=torch.bool), True, len(flat) + 1)
