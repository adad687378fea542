"""One or two numbers that make a method as confident as it should be."""

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from uqmed import categorical

HIGHEST_TEMPERATURE = 16
# Bounded, as perfect labels would drive a temperature to zero.
_LOG_TEMPERATURES = np.linspace(np.log(0.25), np.log(HIGHEST_TEMPERATURE), 19)
# 1 comes first, and wins where the data cannot tell them apart.
_POWERS = sorted(np.linspace(0.8, 1.2, 17).round(3).tolist(), key=lambda power: abs(power - 1))
MAX_VOXELS = 2**18


def nll_by_temperature(logits: Tensor, reference: Tensor, exclusive: bool, most: int = MAX_VOXELS) -> np.ndarray:
    """The summed NLL at each temperature of a grid, then the number of voxels. More than ``most`` are thinned."""
    step = (reference[:, 0].numel() // most) | 1
    logits = logits.flatten(2)[:, :, ::step].float().contiguous()
    reference = reference.flatten(2)[:, :, ::step]
    if exclusive and logits.shape[1] == 2:
        logits, exclusive = logits.diff(dim=1), False
    sums = [
        categorical.negative_log_likelihood(logits / temperature, reference, exclusive)
        .clamp(max=categorical.MAX_NLL)
        .sum(dtype=torch.float64)
        for temperature in np.exp(_LOG_TEMPERATURES).tolist()
    ]
    return step * np.append(torch.stack(sums).cpu().numpy(), logits[:, 0].numel())


def best_temperature(sums: np.ndarray) -> tuple[float, float]:
    """The temperature and its mean NLL, from added-up ``nll_by_temperature``."""
    fine = np.linspace(_LOG_TEMPERATURES[0], _LOG_TEMPERATURES[-1], 1001)
    nll = CubicSpline(_LOG_TEMPERATURES, sums[:-1] / sums[-1])(fine)
    return float(np.exp(fine[nll.argmin()])), float(nll.min())


def moments_by_power(error: Tensor, std: Tensor) -> dict[str, np.ndarray]:
    """Sums that tell how σ to each power of a grid describes the errors. Large images are thinned evenly."""
    step = (len(error) // MAX_VOXELS) | 1
    squared, log_variance = error[::step].double().square(), 2 * std[::step].double().log()
    variances = (torch.exp(power * log_variance) for power in _POWERS)
    by_power = torch.stack([torch.stack([(squared / variance).sum(), variance.sum()]) for variance in variances])
    return {"by_power": step * by_power.cpu().numpy(), "error": step * np.array([float(squared.sum()), len(squared)])}


def best_power(sums: dict[str, np.ndarray]) -> tuple[float, float]:
    """The s and γ at which s·σ^γ gives a mean squared z-score of 1, and a mean variance nearest the squared error.

    A network has learnt its training patients' hardest voxels best, so a cap understates large errors the most.
    """
    (z_squared, variance), (error, count) = sums["by_power"].T, sums["error"]
    if not error > 0:
        return 1e-3, 1.0
    best = np.abs(np.log(z_squared / count * variance / error)).round(4).argmin()
    return float(np.sqrt(z_squared[best] / count)), _POWERS[best]
