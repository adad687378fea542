"""One number that makes a method as confident as it should be."""

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from uqmed import categorical

# Bounded, as perfect labels would drive a temperature to zero.
_LOG_TEMPERATURES = np.linspace(np.log(0.25), np.log(16), 19)
_MAX_VOXELS = 2**18


def nll_by_temperature(logits: Tensor, reference: Tensor, exclusive: bool) -> np.ndarray:
    """The summed NLL at each temperature of a grid, then the number of voxels. Large images are thinned evenly."""
    step = (logits[:, 0].numel() // _MAX_VOXELS) | 1
    logits, reference = (maps.flatten(2)[:, :, ::step] for maps in (logits.float(), reference))
    if exclusive and logits.shape[1] == 2:
        logits, exclusive = categorical.structure_logits(logits, exclusive), False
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
