"""The autoencoder whose bottleneck is one of the BayesCap paper's shift detectors."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from monai.networks.nets import AutoEncoder
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed.stored import Array, Record

_SIDE = 32
_STEPS = 200


def thumbnails(images: Tensor) -> np.ndarray:
    """Small standardised grey pictures of a batch; of a volume, the middle slice along its last axis."""
    while images.ndim > 4:
        images = images[..., images.shape[-1] // 2]
    small = F.adaptive_avg_pool2d(
        images.float().mean(1, keepdim=True).reshape(len(images), 1, images.shape[2], -1), _SIDE
    )
    std, mean = torch.std_mean(small, dim=(2, 3), keepdim=True)
    return ((small - mean) / std.clamp_min(1e-30)).cpu().numpy()


class Encoder(Record):
    """The trained half that maps a thumbnail to its bottleneck."""

    weights: dict[str, Array]

    @classmethod
    def fit(cls, pictures: np.ndarray) -> Self:
        data = torch.from_numpy(pictures)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            network = _autoencoder()
            optimizer = torch.optim.Adam(network.parameters(), 5e-3)
            for _ in range(_STEPS):
                batch = data[torch.randint(len(data), (16,))]
                optimizer.zero_grad()
                F.mse_loss(network(batch), batch).backward()
                optimizer.step()
        return cls(weights={name: tensor.numpy() for name, tensor in network.encode.state_dict().items()})

    @cached_property
    def _network(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            encoder = _autoencoder().encode
        encoder.load_state_dict({name: torch.from_numpy(array) for name, array in self.weights.items()})
        return encoder.requires_grad_(False)

    def encode(self, pictures: np.ndarray) -> np.ndarray:
        return self._network(torch.from_numpy(pictures)).flatten(1).numpy()


def _autoencoder() -> AutoEncoder:
    return AutoEncoder(2, 1, 1, channels=(8, 16, 8), strides=(2, 2, 2), norm=None)  # type: ignore[arg-type]
