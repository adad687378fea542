"""The loss of variational visible layers."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn


class VariationalOutput(NamedTuple):
    """The logits of one weight sample, the weights' KL divergence, and the share of weights that are variational."""

    logits: Tensor
    kl: Tensor
    variational_share: float


class ELBOLoss(nn.Module):
    """NLL + β·KL: equation 1 of Abboud et al.

    Args:
        likelihood: Gives the mean negative log-likelihood of logits and labels.
        beta: β. By default the paper's: variational weights ÷ all weights.
    """

    def __init__(self, likelihood: Callable[[Tensor, Tensor], Tensor], beta: float | None = None) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.beta = beta

    def forward(self, output: VariationalOutput, target: Tensor) -> Tensor:
        beta = output.variational_share if self.beta is None else self.beta
        return self.likelihood(output.logits.float(), target) + beta * output.kl
