"""Pooled activations of the frozen network, which tell one kind of scan from another."""

from collections.abc import Iterable
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from uqmed.networks.tracing import Hook, Layer

# Few enough that a covariance can be estimated from some dozens of patients, and stored.
_LAYERS = 4
_CHANNELS = 24


def feature_layers(layers: list[Layer]) -> list[str]:
    """Layers spread evenly from the first to the last but one."""
    if not layers:
        return []
    places = np.linspace(0, max(len(layers) - 2, 0), _LAYERS).round().astype(int)
    return list(dict.fromkeys(layers[place].name for place in places))


class FeaturePool:
    """Gathers channel means and deviations over one batch, or over all the windows of one case."""

    def __init__(self, names: list[str]) -> None:
        self._moments: dict[str, list[Tensor]] = {name: [] for name in names}
        self.hooks: dict[str, Hook] = {name: partial(self._record, name) for name in names}

    def _record(self, name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.add(name, [output.movedim(-1, 1) if isinstance(module, nn.Linear) else output])

    def add(self, name: str, maps: Iterable[Tensor]) -> None:
        """Several maps count as the channels of one."""
        moments = torch.cat([_moments(each[:, :_CHANNELS]) for each in islice(maps, _CHANNELS)], dim=2)
        self._moments.setdefault(name, []).append(moments[..., :_CHANNELS])

    def features(self, cases: int) -> Tensor:
        parts = []
        for calls in self._moments.values():
            # A layer that is called again, or on several windows, is averaged over those calls.
            mean, mean_square = torch.cat([call.unflatten(0, (cases, -1)) for call in calls], dim=1).mean(1).unbind(1)
            parts += [mean, (mean_square - mean.square()).clamp_min(0).sqrt()]
        return torch.cat([part.to(parts[0].device) for part in parts], dim=1)


def _moments(maps: Tensor) -> Tensor:
    """(batch, 2, channel): the mean and the mean square."""
    voxels = maps.float().reshape(*maps.shape[:2], -1)
    return torch.stack([voxels.mean(2), torch.linalg.vector_norm(voxels, dim=2).square() / voxels.shape[2]], dim=1)
