"""A last layer whose σ comes from a Laplace approximation."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from uqmed import processes
from uqmed.errors import InputError
from uqmed.inferers.base import Batches
from uqmed.inferers.last_layer import LastLayerInferer
from uqmed.networks.tracing import Layer, hooked


class LaplaceInferer(LastLayerInferer):
    """``last_layer`` without training: one pass over the data gives each weight of each channel its own σ.

    1 ÷ σ² is Σ h²·p(1 − p) over all voxels, the diagonal of the Gauss-Newton matrix, plus the prior's precision.
    Voxels are not independent, so that gives only the proportions, and the overall size is chosen as for ``vvl``.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="laplace", example=images)
    """

    name = "laplace"

    @property
    def has_weights(self) -> bool:
        """None that a trainer would change."""
        return False

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        super()._build(network, example, layers)
        if not self._closed_form:
            raise InputError(f"laplace needs a layer that gives the logits, and {self._name!r} does not. Use vvl.")

    @torch.no_grad()
    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        gaussians = [gaussian for _, gaussian in self.variational.gaussians()]
        sums = [torch.zeros_like(each.log_sigma, device="cpu", dtype=torch.float64) for each in gaussians]
        for images, _ in batches:
            for total, part in zip(sums, self._curvature(images, network), strict=True):
                total += part.cpu()
        for gaussian, *parts in zip(gaussians, *processes.gathered(sums), strict=True):
            gaussian.log_sigma.copy_(-(torch.stack(parts).sum(0) + float(gaussian.unit) ** -2).log() / 2)

    def _curvature(self, images: Tensor, network: nn.Module) -> tuple[Tensor, ...]:
        """The layer is linear in its weights, so its gradient on h² adds up h²·p(1 − p) for each of them."""
        layer, seen = network.get_submodule(self._name), list[tuple[Tensor, ...]]()
        with hooked(network, {self._name: lambda module, hidden, output: seen.append(hidden)}):
            logits = network(images)
        probability = logits.softmax(1) if self.exclusive else logits.sigmoid()
        hidden, *rest = seen[0]
        with torch.enable_grad():
            weights = {kind: torch.zeros_like(own, requires_grad=True) for kind, own in layer.named_parameters()}
            squares = functional_call(layer, weights, (hidden.square(), *rest))
            return torch.autograd.grad(squares, [*weights.values()], probability * (1 - probability))
