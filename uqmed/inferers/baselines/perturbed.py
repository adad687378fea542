"""Test-time augmentation and dropout, as Upadhyay et al. use them."""

from functools import partial
from typing import ClassVar

import torch
from monai.inferers import Inferer
from torch import Generator, Tensor, nn

from uqmed.errors import InputError
from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.baselines.perturbations import Perturbation, affine, corruption, noise
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.networks.tracing import Layer, hooked, last_layer

_DROPOUT = 0.2
# Of the output's range. An empty background can give the same output every time, and an infinite NLL.
_LEAST_STD = 1e-3


class PerturbedInferer(UncertaintyInferer):
    """A Gaussian around the frozen network's output, with the deviation of its outputs under random changes.

    Args:
        samples: Changed passes. The same changes serve every case.
    """

    returns = ContinuousPrediction
    is_one_pass = False
    _perturbations: ClassVar[tuple[Perturbation, ...]] = ()
    _drops: ClassVar[bool] = False

    def __init__(self, *, samples: int = 10, seed: int = 0, window: Inferer | None = None) -> None:
        super().__init__(window, samples=samples, seed=seed)
        if samples < 2:
            raise InputError(f"samples must be at least 2, got {samples}.")

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        if self._image_output(network, example).ndim == 3:
            raise InputError(f"{self.name} needs images of two or three axes, and these have one.")
        if self._drops:
            self._require(layers)
            self._last = last_layer(layers)

    def _predict(self, inputs: Tensor, network: nn.Module) -> ContinuousPrediction:
        mean, features = self._plain_pass(inputs, network)
        generator, samples = Generator().manual_seed(self.options["seed"]), self.options["samples"]
        sums, squares = torch.zeros_like(mean, dtype=torch.float32), torch.zeros_like(mean, dtype=torch.float32)
        for _ in range(samples):
            offset = self._changed_pass(inputs, network, generator) - mean
            sums += offset
            squares += offset.float().square()
        variance = ((squares - sums.square() / samples) / (samples - 1)).clamp_min(0)
        low, high = mean.flatten(1).float().aminmax(dim=1)
        least = _LEAST_STD * torch.where(high > low, high - low, 1.0).view(-1, *[1] * (mean.ndim - 1))
        std = (variance + least.square()).sqrt()
        return ContinuousPrediction(mean=mean, std=std, beta=torch.full_like(std, 2.0), features=features)

    def _changed_pass(self, inputs: Tensor, network: nn.Module, generator: Generator) -> Tensor:
        ways_back = []
        for perturb in self._perturbations:
            inputs, back = perturb(inputs, generator)
            ways_back.append(back)
        with hooked(network, {self._last: partial(_with_dropout, generator)} if self._drops else {}):
            output = self._windowed(inputs, network, network)
        for back in reversed(ways_back):
            output = back(output)
        return output


def _with_dropout(generator: Generator, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    hidden, *rest = inputs
    kept = torch.rand(hidden.shape[1:], generator=generator, device="cpu") >= _DROPOUT
    return layer.forward(hidden * kept.to(hidden) / (1 - _DROPOUT), *rest)


class NoiseTTAInferer(PerturbedInferer):
    """Gaussian noise on each voxel: the paper's TTDAp.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="tta_noise", example=images, samples=20)
    """

    name = "tta_noise"
    _perturbations = (noise,)


class AffineTTAInferer(PerturbedInferer):
    """Turns, zooms and shifts, with the outputs mapped back: the paper's TTDAa.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="tta_affine", example=images, samples=20)
    """

    name = "tta_affine"
    _perturbations = (affine,)


class CorruptionTTAInferer(PerturbedInferer):
    """Blur, contrast and colour: the paper's TTDAc.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="tta_corruption", example=images, samples=20)
    """

    name = "tta_corruption"
    _perturbations = (corruption,)


class FullTTAInferer(PerturbedInferer):
    """All three: the paper's TTDApac.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="tta_all", example=images, samples=20)
    """

    name = "tta_all"
    _perturbations = (affine, corruption, noise)


class DropoutInferer(PerturbedInferer):
    """Dropout of a fifth of the last layer's input: the paper's DO.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="dropout", example=images, samples=20)
    """

    name = "dropout"
    _drops = True


class DropoutTTAInferer(FullTTAInferer):
    """That dropout with all three augmentations: the paper's DOpac.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="dropout_tta", example=images, samples=20)
    """

    name = "dropout_tta"
    _drops = True
