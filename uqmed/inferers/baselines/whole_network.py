"""Variational inference throughout a network."""

from itertools import islice
from typing import Any

import torch
from monai.inferers import Inferer
from torch import nn

from uqmed import categorical
from uqmed.errors import InputError
from uqmed.inferers.base import Batches
from uqmed.inferers.vvl import VVLInferer

_BATCHES_FOR_GRADIENTS = 32


class MeanFieldInferer(VVLInferer):
    """Gaussian weights in every layer, trained from new weights (Blundell et al., ICML 2015).

    The arguments are ``VVLInferer``'s.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="mean_field", example=images)
    """

    name = "mean_field"
    trains_backbone = True
    _scheme = "joint"

    def __init__(
        self,
        *,
        samples: int = 5,
        sigma: float | None = None,
        activation: str | None = None,
        seed: int = 0,
        window: Inferer | None = None,
    ) -> None:
        shared: dict[str, Any] = {"samples": samples, "sigma": sigma, "activation": activation}
        super().__init__(layers="all", scheme=self._scheme, **shared, seed=seed, window=window)
        del self.options["layers"], self.options["scheme"], self.options["use_mean"]


class SparseInferer(MeanFieldInferer):
    """The weights with the largest gradients become Gaussian, and training goes on (Abboud et al., MICCAI 2024).

    Args:
        variational_share: Of all weights. The other arguments are ``VVLInferer``'s.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="sparse_vi", example=images)
    """

    name = "sparse_vi"
    _scheme = "trainable"
    _sparse = True

    def __init__(
        self,
        *,
        variational_share: float = 0.01,
        samples: int = 5,
        sigma: float | None = None,
        activation: str | None = None,
        seed: int = 0,
        window: Inferer | None = None,
    ) -> None:
        super().__init__(samples=samples, sigma=sigma, activation=activation, seed=seed, window=window)
        if not 0 < variational_share <= 1:
            raise InputError(f"variational_share must lie above 0 and at most at 1, got {variational_share}.")
        self.options["variational_share"] = variational_share

    def before_fit(self, network: nn.Module, batches: Batches) -> None:
        self.eval().variational.use_means()
        means = [mean for mean, _ in self.variational.gaussians()]
        importance = [torch.zeros_like(mean) for mean in means]
        for image, label in islice(batches, _BATCHES_FOR_GRADIENTS):
            logits, label = categorical.without_ignored(self.variational(image), label, self.exclusive)
            reference = categorical.reference_masks(label, logits.shape, self.exclusive)
            loss = categorical.negative_log_likelihood(logits, reference, self.exclusive).mean()
            gradients = torch.autograd.grad(loss, means, materialize_grads=True)
            for total, gradient in zip(importance, gradients, strict=True):
                total += gradient.square()
        self.variational.keep_variational(importance, self.options["variational_share"])
