"""Uncertainty for stored segmentations, with nothing to train."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from uqmed.errors import InputError
from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.crops import ABSENT, OUTSIDE, Crop
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.networks.outputs import StoredOutput
from uqmed.structures.masks import Box, Mask, padded
from uqmed.structures.shapes import Space
from uqmed.structures.surfaces import signed_distance

REACH = 15.0  # mm, or hundredths of a picture's side. No bound reaches further from a hard mask.


@dataclass(frozen=True, eq=False)
class StoredOutputs:
    """One case's, on its own grid."""

    masks: Sequence[Mask]
    space: Space
    judged: Sequence[int]
    logits: Sequence[tuple[np.ndarray, Box]] | None = None
    exclusive: bool = True
    folds: Sequence[Sequence[Mask]] = ()
    image: np.ndarray | None = None
    label_map: np.ndarray | None = None  # what is written as the prediction, if not the masks
    unlisted: Sequence[int] = ()  # as in ``StoredSegmentation``


class AsStoredInferer(UncertaintyInferer):
    """Stored probabilities get a temperature. A hard mask's logit is the distance to its outline, likewise scaled.

    So the inner and outer mask of a hard mask are that mask, shrunk and grown by a calibrated distance.

    Example:
        >>> inferer = AsStoredInferer()
    """

    name = "as_stored"
    returns = CategoricalPrediction
    runs_network = False

    def __init__(self) -> None:
        super().__init__(None)

    @classmethod
    def applies_to(cls, network: nn.Module) -> bool:
        return isinstance(network, StoredOutput)

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        raise InputError("as_stored reads files. Use the bundle stored_predictions, or uqmed.Pipeline with its model.")

    def of_stored(self, stored: StoredOutputs) -> SegmentationPrediction:
        shape = stored.space.shape
        wanted = (mask if index in stored.judged else Mask.empty(len(shape)) for index, mask in enumerate(stored.masks))
        pairs = stored.logits or [_by_distance(mask, stored.space, self.scale) for mask in wanted]
        logits = [Crop(torch.from_numpy(values)[None, None], box, shape, OUTSIDE) for values, box in pairs]
        prediction = SegmentationPrediction.around(
            [Crop.of(mask, shape) for mask in stored.masks],
            logits,
            plain_logits=logits,
            exclusive=stored.exclusive,
            is_postprocessed=True,
            by_distance=stored.logits is None,
            folds=stored.folds,
            deployed=None if stored.label_map is None else torch.from_numpy(stored.label_map)[None, None],
            features=self.features_of(stored),
        )
        return prediction if prediction.by_distance else prediction.scaled(self.scale)

    def features_of(self, stored: StoredOutputs) -> Tensor:
        """For the check for shift: the scan's sampling and levels. Whatever is odd about a mask has its own check."""
        spacing = np.sort(np.pad(stored.space.spacing, (0, 3 - len(stored.space.shape)), "edge"))
        found = [*np.log(spacing), np.log(np.prod(stored.space.shape) * spacing.prod()) / 3]
        for channel in () if stored.image is None else stored.image:
            step = max(round((channel.size / 2**16) ** (1 / channel.ndim)), 1)
            low, middle, high = np.quantile(channel[(slice(None, None, step),) * channel.ndim], [0.01, 0.5, 0.99])
            found += [np.arcsinh(low / (high - low or 1)), (middle - low) / (high - low or 1), np.arcsinh(high - low)]
        return torch.tensor([found], dtype=torch.float32, device="cpu")


def _by_distance(mask: Mask, space: Space, scale: float) -> tuple[np.ndarray, Box]:
    if not mask.count:
        return np.full((1,) * len(space.shape), ABSENT, np.float32), (slice(0, 1),) * len(space.shape)
    reach = max(REACH, 2 * space.spacing[space.long_axes].min())
    box = padded(mask.box, np.ceil(reach / space.spacing).astype(int), space.shape)
    logits = signed_distance(mask.within(box), space.spacing)
    is_beyond = logits > reach
    logits /= np.float32(-scale)
    np.putmask(logits, is_beyond, ABSENT)
    return logits, box
