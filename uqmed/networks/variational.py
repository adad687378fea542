"""Mean-field Gaussian weights for any linear layer or convolution."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from uqmed.errors import InputError
from uqmed.networks.copies import without_side_outputs
from uqmed.networks.tracing import weight_layers


class GaussianWeight(nn.Module):
    """Turns a weight μ into the sample μ + σ·ε. The layer keeps its own class, so stride, groups and the rest hold.

    The prior is N(0, s²), where s is ``unit``: the root mean square of the layer's trained weights.
    """

    unit: Tensor
    noise: Tensor
    chosen: Tensor | None  # 1 for a variational weight and 0 for a plain one, where not all are variational

    def __init__(self, mean: Tensor, unit: float, size: float, sparse: bool = False) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full_like(mean, math.log(size * unit)))
        self.register_buffer("unit", mean.new_tensor(unit))
        self.register_buffer("noise", torch.zeros_like(mean), persistent=False)
        self.register_buffer("chosen", torch.ones_like(mean) if sparse else None)

    def forward(self, mean: Tensor) -> Tensor:
        return mean + self.log_sigma.exp() * self.of_chosen(self.noise)

    def of_chosen(self, values: Tensor) -> Tensor:
        return values if self.chosen is None else values * self.chosen

    def kl(self, mean: Tensor) -> Tensor:
        """KL(N(μ, σ²) ‖ N(0, s²)) of each weight."""
        log_ratio = self.log_sigma - self.unit.log()
        return self.of_chosen(0.5 * ((2 * log_ratio).exp() + (mean / self.unit) ** 2 - 1) - log_ratio)


class VariationalNetwork(nn.Module):
    """A copy of ``network`` whose named layers have Gaussian weights and biases.

    It runs with the means until ``draw`` sets a sample, which then serves every call up to the next ``draw``.

    Args:
        layers: Names as in ``network.named_modules()``.
        size: The first σ, as a share of the root mean square of each layer's weights.
        train_backbone: Whether the other parameters, and batch-norm statistics, are trained too.
        sparse: Whether ``keep_variational`` will leave only some weights of those layers variational.
    """

    def __init__(
        self,
        network: nn.Module,
        layers: Sequence[str],
        *,
        size: float = 0.05,
        train_backbone: bool = False,
        sparse: bool = False,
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
                    parametrize.register_parametrization(layer, kind, GaussianWeight(mean, unit, size, sparse))
            layer.requires_grad_(True)
        self.eval()
        self._count()
        self.register_load_state_dict_post_hook(lambda module, _: module._count())

    def _count(self) -> None:
        """Counted once, since reading a GPU's tensor makes a training step wait."""
        gaussians = [gaussian for _, gaussian in self.gaussians()]
        self.variational_weights = sum(int(each.of_chosen(torch.ones_like(each.noise)).sum()) for each in gaussians)
        sigmas = sum(each.log_sigma.numel() for each in gaussians)
        self._weights = sum(parameter.numel() for parameter in self.parameters()) - sigmas

    @torch.no_grad()
    def keep_variational(self, importance: Sequence[Tensor], share: float) -> None:
        """Leave variational the most important share of all weights. ``importance`` follows ``gaussians``."""
        scores = torch.cat([part.flatten() for part in importance])
        count = min(max(round(share * self._weights), 1), len(scores))
        chosen = torch.zeros_like(scores).index_fill_(0, scores.topk(count).indices, 1)
        parts = chosen.split([part.numel() for part in importance])
        for (mean, gaussian), part in zip(self.gaussians(), parts, strict=True):
            gaussian.chosen = part.view(mean.shape).clone()
        self._count()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def train(self, mode: bool = True) -> "VariationalNetwork":
        super().train(mode and self.train_backbone)
        without_side_outputs(self.network)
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
        return torch.stack([each.kl(mean).sum() for mean, each in self.gaussians()]).sum() / self.variational_weights

    @property
    def variational_share(self) -> float:
        """The paper's β: variational weights ÷ all weights."""
        return self.variational_weights / self._weights

    @property
    def size(self) -> float:
        """The geometric mean of σ ÷ s."""
        ratios = [each.of_chosen(each.log_sigma - each.unit.log()).sum() for _, each in self.gaussians()]
        return math.exp(float(torch.stack(ratios).detach().sum()) / self.variational_weights)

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
