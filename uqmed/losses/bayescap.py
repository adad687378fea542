"""BayesCap's loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqmed.errors import InputError, require_same_shape
from uqmed.losses.generalized_gaussian import negative_log_likelihood


class CapOutput(NamedTuple):
    """The frozen output ŷ and the cap's distribution around its own copy ỹ of it."""

    frozen: Tensor
    mean: Tensor
    log_std: Tensor
    shape: Tensor
    data_range: Tensor


class BayesCapLoss(nn.Module):
    """λ·|ỹ − ŷ|² plus the generalised Gaussian's negative log-likelihood: equation 10 of Upadhyay et al.

    Intensities are counted in units of the labels' range, so that λ means the same for any data.

    Args:
        identity_weight: λ at the start of training.
        final_identity_weight: λ at its end, reached exponentially. By default λ is constant.
        error_focus: Each voxel's likelihood is weighted by its σ to this power, held fixed.
            At 0, as in the paper, an empty background takes most of the cap's effort.
    """

    def __init__(
        self, identity_weight: float = 1e4, final_identity_weight: float | None = None, error_focus: float = 1.5
    ) -> None:
        super().__init__()
        self.error_focus = error_focus
        self.start = identity_weight
        self.end = identity_weight if final_identity_weight is None else final_identity_weight
        if min(self.start, self.end) < 0 or (self.start != self.end and min(self.start, self.end) == 0):
            raise InputError(f"λ cannot go exponentially from {self.start} to {self.end}. Pass two positive weights.")
        self.identity_weight = self.start

    def anneal(self, progress: float) -> None:
        """Set λ for a share of the training, from 0 to 1."""
        self.identity_weight = self.start ** (1 - progress) * self.end**progress

    def forward(self, output: CapOutput, target: Tensor) -> Tensor:
        require_same_shape(output.frozen.shape, target.shape)
        with torch.autocast(target.device.type, enabled=False):
            frozen, mean, log_std, shape, data_range = (part.float() for part in output)
            identity = ((mean - frozen) / data_range).square()
            likelihood = negative_log_likelihood(target.float() - mean, log_std, shape)
            weight = (self.error_focus * log_std.detach()).exp()
            return (self.identity_weight * identity + likelihood * weight / weight.mean()).mean()

    def for_validation(self, output: CapOutput, target: Tensor) -> Tensor:
        """The plain likelihood around the frozen output. The loss's weights move, so it cannot compare epochs."""
        return negative_log_likelihood(target.float() - output.frozen.float(), output.log_std, output.shape).mean()
