"""The BayesCap paper's third detector of shift: the distance in an autoencoder's bottleneck."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from monai.networks.nets import AutoEncoder
from torch import Tensor
from torch.nn import functional as F

from uqmed.calibration.shift import FEATURES, ShiftReference, is_shifted
from uqmed.datasets.sample import Sample

_SIDE = 32
_STEPS = 200


class AutoencoderDetector:
    def __init__(self, training: Iterable[Sample], calibration: Iterable[Sample]) -> None:
        pictures = torch.cat([_thumbnail(sample) for sample in training])
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            network = AutoEncoder(2, 1, 1, channels=(8, 16, 8), strides=(2, 2, 2), norm=None)  # type: ignore[arg-type]
            optimizer = torch.optim.Adam(network.parameters(), 5e-3)
            for _ in range(_STEPS):
                batch = pictures[torch.randint(len(pictures), (16,))]
                optimizer.zero_grad()
                F.mse_loss(network(batch), batch).backward()
                optimizer.step()
        self._encode = network.encode.requires_grad_(False)
        self._centre = self._encode(pictures).mean(0)
        patients, distances = zip(*((one.patient_id, float(self._distance(one))) for one in calibration), strict=True)
        numbers = np.unique(patients, return_inverse=True)[1].tolist()
        self._reference = ShiftReference(patients=numbers, distances={FEATURES: np.array(distances)})

    def flags(self, samples: Sequence[Sample]) -> list[bool]:
        return is_shifted(self._reference.p_value(torch.stack([self._distance(one) for one in samples]))).tolist()

    def _distance(self, sample: Sample) -> Tensor:
        return (self._encode(_thumbnail(sample)) - self._centre).norm().double()


def _thumbnail(sample: Sample) -> Tensor:
    """A small standardised grey picture; of a volume, the middle slice along its last axis."""
    image = sample.inputs[..., sample.inputs.shape[-1] // 2] if sample.inputs.ndim > 4 else sample.inputs
    small = F.adaptive_avg_pool2d(image.float().mean(1).reshape(1, 1, image.shape[2], -1).cpu(), _SIDE)
    return (small - small.mean()) / small.std().clamp_min(1e-30)
