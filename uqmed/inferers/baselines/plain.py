"""The network's own probabilities."""

from collections.abc import Iterator

from monai.inferers import Inferer
from torch import Tensor, nn

from uqmed.categorical import is_exclusive
from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.predictions import CategoricalPrediction


class PlainInferer(UncertaintyInferer):
    """Adds no weights. Calibration still gives it a temperature, bounds and triage.

    Args:
        activation: ``"softmax"`` or ``"sigmoid"``. By default several channels mean softmax.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="plain", example=images)
    """

    name = "plain"
    returns = CategoricalPrediction

    def __init__(self, *, activation: str | None = None, window: Inferer | None = None) -> None:
        super().__init__(window, activation=activation)

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        return self._prediction(*self._plain_pass(inputs, network))

    def _predict_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[CategoricalPrediction]:
        for (plain,), features in self._plain_slabs(inputs, network, lambda window: [network(window)]):
            yield self._prediction(plain, features)

    def _prediction(self, plain: Tensor, features: Tensor) -> CategoricalPrediction:
        exclusive = is_exclusive(self.options["activation"], plain.shape[1])
        return CategoricalPrediction(logits=plain, plain_logits=plain, exclusive=exclusive, features=features)
