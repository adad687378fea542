"""Mean-field Gaussian weights for any linear layer or convolution."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from uqmed.errors import InputError
from uqmed.networks.tracing import weight_layers


class GaussianWeight(nn.Module):
    """Turns a weight μ into the sample μ + σ·ε. The layer keeps its own class, so stride, groups and the rest hold.

    The prior is N(0, s²), where s is ``unit``: the root mean square of the layer's trained weights.
    """

    unit: Tensor
    noise: Tensor

    def __init__(self, mean: Tensor, unit: float, size: float) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full_like(mean, math.log(size * unit)))
        self.register_buffer("unit", mean.new_tensor(unit))
        self.register_buffer("noise", torch.zeros_like(mean), persistent=False)

    def forward(self, mean: Tensor) -> Tensor:
        return mean + self.log_sigma.exp() * self.noise

    def kl(self, mean: Tensor) -> Tensor:
        """KL(N(μ, σ²) ‖ N(0, s²)) of each weight."""
        log_ratio = self.log_sigma - self.unit.log()
        return 0.5 * ((2 * log_ratio).exp() + (mean / self.unit) ** 2 - 1) - log_ratio


class VariationalNetwork(nn.Module):
    """A copy of ``network`` whose named layers have Gaussian weights and biases.

    It runs with the means until ``draw`` sets a sample, which then serves every call up to the next ``draw``.

    Args:
        layers: Names as in ``network.named_modules()``.
        size: The first σ, as a share of the root mean square of each layer's weights.
        train_backbone: Whether the other parameters, and batch-norm statistics, are trained too.
    """

    def __init__(
        self, network: nn.Module, layers: Sequence[str], *, size: float = 0.05, train_backbone: bool = False
    ) -> None:
        super().__init__()
        self.layers = list(dict.fromkeys(layers))
        _check_convertible(network, self.layers)
        self.network = deepcopy(network).requires_grad_(train_backbone)
        self.train_backbone = train_backbone
        for name in self.layers:
            layer = self.network.get_submodule(name)
            unit = float(cast(Tensor, layer.weight).detach().square().mean().sqrt()) or 1.0
            for kind in ("weight", "bias"):
                if (mean := getattr(layer, kind)) is not None:
                    parametrize.register_parametrization(layer, kind, GaussianWeight(mean, unit, size))
            layer.requires_grad_(True)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def train(self, mode: bool = True) -> "VariationalNetwork":
        super().train(mode and self.train_backbone)
        # Networks with deep supervision look at their own flag, and then return more than the logits.
        self.network.training = False
        return self

    def gaussians(self) -> list[tuple[Tensor, GaussianWeight]]:
        """Each variational tensor's mean and its distribution: weight before bias, layer by layer."""
        chains = [
            chain
            for name in self.layers
            for chain in cast(nn.ModuleDict, self.network.get_submodule(name).parametrizations).values()
        ]
        return [(chain.original, chain[-1]) for chain in cast(list[parametrize.ParametrizationList], chains)]  # type: ignore[misc]

    def draw(self, noise: Sequence[Tensor] | None = None) -> None:
        """Set the weight sample: a random one, or that of ``noise``, which has a tensor for each of ``gaussians``."""
        for index, (mean, gaussian) in enumerate(self.gaussians()):
            gaussian.noise = torch.randn_like(mean) if noise is None else noise[index].to(mean)

    def use_means(self) -> None:
        self.draw([torch.zeros_like(mean) for mean, _ in self.gaussians()])

    def kl(self) -> Tensor:
        """The KL divergence from the prior, as a mean over the variational weights."""
        return torch.cat([gaussian.kl(mean).flatten() for mean, gaussian in self.gaussians()]).mean()

    @property
    def variational_share(self) -> float:
        """The paper's β: variational weights ÷ all weights."""
        variational = sum(mean.numel() for mean, _ in self.gaussians())
        return variational / (sum(parameter.numel() for parameter in self.parameters()) - variational)

    @property
    def size(self) -> float:
        """The geometric mean of σ ÷ s."""
        ratios = [(gaussian.log_sigma - gaussian.unit.log()).flatten() for _, gaussian in self.gaussians()]
        return float(torch.cat(ratios).detach().mean().exp())

    @torch.no_grad()
    def resize(self, size: float) -> None:
        """Scale every σ by one factor, which keeps the proportions that training found."""
        shift = math.log(size / self.size)
        for _, gaussian in self.gaussians():
            gaussian.log_sigma.add_(shift)


def _check_convertible(network: nn.Module, names: list[str]) -> None:
    convertible = weight_layers(network)
    choices = f"Choose from: {', '.join(convertible)}."
    if not names:
        raise InputError(f"No layer was named to be made variational. {choices}")
    for name in names:
        if name not in convertible:
            raise InputError(f"The network has no layer {name!r} to convert. {choices}")
        # Copies of a parametrised layer share their class, so converting one would break the caller's network.
        if parametrize.is_parametrized(convertible[name]) or not isinstance(convertible[name].weight, nn.Parameter):
            raise InputError(
                f"The layer {name!r} computes its weights, as under weight or spectral normalisation. "
                "Remove that from the trained network first, or name another layer."
            )
