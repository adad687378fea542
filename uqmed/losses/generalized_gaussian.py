"""The generalised Gaussian, written in its standard deviation σ and its shape β (1 is Laplace, 2 is Gauss)."""

import math

import torch
from torch import Tensor

# An exactly zero background would drive σ to zero and β to its end without these bounds.
_LOG_STD_REACH = math.log(100)
_SHAPE_RANGE = (0.5, 4.0)


def bounded_log_std(head: Tensor, typical_std: Tensor) -> Tensor:
    return typical_std.log() + _LOG_STD_REACH * torch.tanh(head / _LOG_STD_REACH)


def bounded_shape(head: Tensor) -> Tensor:
    low, high = _SHAPE_RANGE
    return low + (high - low) * torch.sigmoid(head - 1)


def log_scale(log_std: Tensor, shape: Tensor) -> Tensor:
    """log α, from σ² = α² Γ(3/β) ÷ Γ(1/β)."""
    return log_std + 0.5 * (torch.lgamma(1 / shape) - torch.lgamma(3 / shape))


def negative_log_likelihood(residual: Tensor, log_std: Tensor, shape: Tensor) -> Tensor:
    """(|r| ÷ α)^β − log(β ÷ 2α) + log Γ(1/β), for each element."""
    log_alpha = log_scale(log_std, shape)
    return _power(residual, log_alpha, shape) - shape.log() + log_alpha + torch.lgamma(1 / shape) + math.log(2)


def central_mass(residual: Tensor, log_std: Tensor, shape: Tensor) -> Tensor:
    """The probability of an error smaller than ``residual`` in size. It is uniform where the model is right."""
    return torch.special.gammainc(1 / shape, _power(residual, log_scale(log_std, shape), shape))


def _power(residual: Tensor, log_alpha: Tensor, shape: Tensor) -> Tensor:
    # For β < 1 the gradient at a residual of zero is infinite.
    return (residual.abs() * torch.exp(-log_alpha)).clamp_min(1e-8) ** shape
