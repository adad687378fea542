"""A deep ensemble (Lakshminarayanan et al., NeurIPS 2017)."""

from collections.abc import Callable

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from uqmed.categorical import is_exclusive
from uqmed.errors import InputError
from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.samples import SampleAverage
from uqmed.networks.copies import reinitialised, without_side_outputs
from uqmed.networks.tracing import Layer


class EnsembleInferer(UncertaintyInferer):
    """The frozen network and copies of it, trained side by side from new weights. The masks follow their mean.

    Args:
        members: With the frozen network.
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="ensemble", example=images, members=3)
    """

    name = "ensemble"
    returns = CategoricalPrediction
    is_one_pass = False
    trains_backbone = from_scratch = True

    def __init__(self, *, members: int = 5, activation: str | None = None, window: Inferer | None = None) -> None:
        super().__init__(window, members=members, activation=activation)
        if members < 2:
            raise InputError(f"members must be at least 2, got {members}.")

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        self._require(layers)
        self.others = nn.ModuleList(
            reinitialised(network, self.build_network) for _ in range(self.options["members"] - 1)
        )

    def training_output(self, inputs: Tensor, network: nn.Module) -> Tensor:
        return torch.stack([without_side_outputs(member)(inputs) for member in self.others])

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda outputs, label: torch.stack([likelihood(output, label) for output in outputs]).mean()

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        plain, features = self._plain_pass(inputs, network)
        average = SampleAverage(is_exclusive(self.options["activation"], plain.shape[1]))
        average.add(plain)
        for member in self.others:
            average.add(self._windowed(inputs, network, member))
        return average.prediction(plain, features, use_mean=True)
