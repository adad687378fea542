"""Metrics of a predicted image and its variance, over the whole image and in the foreground."""

import math
from itertools import product

import numpy as np
import torch
from skimage.metrics import structural_similarity
from torch import Tensor
from torch.nn import functional as F

from uqmed.errors import require_same_shape
from uqmed.inferers.blocks import blocks
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.losses.generalized_gaussian import central_mass, negative_log_likelihood
from uqmed.metrics import regions, statistics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Curve, MetricSet, Statistics, counted, mean_in, total
from uqmed.networks.caps import LINEAR_MODES

# Variances are summed in fine logarithmic bins, which are merged into the paper's even ones once the range is known.
_BINS_A_DECADE, _DECADES = 16, 14
_VARIANCE_BINS = 2 * _DECADES * _BINS_A_DECADE
_UCE_BINS = 15
_LEVELS = 20
_MAX_PSNR = 100.0
_SSIM_VOXELS = 2**21  # at a time, as scikit-image holds some fifteen maps


class ContinuousMetrics(MetricSet[ContinuousPrediction]):
    """PSNR and SSIM are means over cases; all else is pooled over voxels.

    Args:
        foreground_level: The share of the input's range above which a voxel is foreground. ``None`` takes all.
        data_range: For PSNR and SSIM. By default each reference's own.
    """

    def __init__(self, foreground_level: float | None = 0.08, data_range: float | None = None) -> None:
        self.foreground_level = foreground_level
        self.data_range = data_range

    def whole(self, observation: Observation[ContinuousPrediction]) -> Tensor:
        mean = observation.prediction.mean
        require_same_shape(mean.shape, observation.reference.shape)
        covered = torch.ones_like(mean, dtype=torch.bool) if observation.covered is None else observation.covered
        return covered.expand_as(mean)

    def foreground(self, observation: Observation[ContinuousPrediction]) -> Tensor:
        whole = self.whole(observation)
        image, size, level = observation.image, whole.shape[2:], self.foreground_level
        head = observation.once(f"foreground {level}", lambda: regions.foreground(image, size, level))
        return whole & head.to(whole.device)

    def psnr(self, observation: Observation[ContinuousPrediction], region: Tensor) -> float:
        pair = observation.prediction.mean, observation.reference
        error = mean_in(region, lambda mean, reference: (mean - reference).double().square(), *pair)
        return self._decibels(error, observation.reference)

    def linear_psnr(self, observation: Observation[ContinuousPrediction]) -> float:
        """In the foreground, of the linear map of the input that suits this case's reference best."""
        region = self.foreground(observation)
        if not (observation.has_image and region.any()):
            return math.nan
        error = observation.once(
            "linear error", lambda: _linear_error(observation.image, observation.reference, region)
        )
        return self._decibels(error, observation.reference)

    def _decibels(self, error: float, reference: Tensor) -> float:
        peak = self._range(reference) ** 2
        return 10 * math.log10(peak / max(error, peak * 10 ** (-_MAX_PSNR / 10)))

    def _range(self, reference: Tensor) -> float:
        return self.data_range or float(reference.max() - reference.min()) or 1.0

    def measure(self, observation: Observation[ContinuousPrediction]) -> Statistics:
        prediction = observation.prediction
        assert prediction.beta is not None
        sums: Statistics = {}
        similarity = _similarity_map(prediction.mean, observation.reference, self._range(observation.reference))
        for prefix, region in (("", self.whole(observation)), ("foreground_", self.foreground(observation))):
            if not region.any():
                continue
            maps = observation.reference, prediction.mean, prediction.std, prediction.beta
            found = total(_voxel_statistics(*block) for block in blocks(region, *maps))
            found["psnr"] = counted(self.psnr(observation, region))
            if (inside := region & ~similarity.isnan()).any():
                found["ssim"] = counted(mean_in(inside, torch.positive, similarity))
            sums |= {prefix + name: value for name, value in found.items()}
        if not math.isnan(linear := self.linear_psnr(observation)):
            sums["foreground_linear_psnr"] = counted(linear)
        return sums

    def summarise(self, sums: Statistics) -> dict[str, float]:
        metrics = statistics.means(sums)
        for prefix in ("", "foreground_"):
            if prefix + "l2" not in metrics:
                continue
            metrics[prefix + "uce"] = _uce(sums[prefix + "by_variance"])
            if metrics[prefix + "l2"] > 0:
                metrics[prefix + "uce_over_mse"] = metrics[prefix + "uce"] / metrics[prefix + "l2"]
            nominal, observed = _coverage(sums[prefix + "by_mass"])
            metrics[prefix + "ece"] = float(np.abs(nominal - observed)[1:-1].mean())
            if (correlation := statistics.correlation(sums[prefix + "moments"])) is not None:
                metrics[prefix + "correlation"] = correlation
        return metrics

    def curves(self, sums: Statistics) -> dict[str, Curve]:
        table = sums["foreground_by_variance"]
        deciles = ((np.cumsum(table[0]) - table[0] / 2) / table[0].sum() * 10).astype(int).clip(max=9)
        count, variance, error = statistics.merge_bins(table, deciles)
        nominal, observed = _coverage(sums["foreground_by_mass"])
        return {
            "reliability": {"x": np.sqrt(variance / count).tolist(), "y": np.sqrt(error / count).tolist()},
            "coverage": {"x": nominal.tolist(), "y": observed.tolist()},
        }


def _voxel_statistics(region: Tensor, reference: Tensor, mean: Tensor, std: Tensor, beta: Tensor) -> Statistics:
    places = region.flatten().nonzero()[:, 0]
    error, std, beta = (maps.flatten().index_select(0, places) for maps in ((reference - mean).float(), std, beta))
    squared, variance, log_std = error.square(), std.square(), std.log()
    variance_bin = ((variance.log10() + _DECADES) * _BINS_A_DECADE).clamp(0, _VARIANCE_BINS - 1).long()
    mass_bin = (central_mass(error, log_std, beta) * _LEVELS).clamp(0, _LEVELS - 1).long()
    return {
        "l1": counted(error.abs()),
        "l2": counted(squared),
        "nll": counted(negative_log_likelihood(error, log_std, beta)),
        "sharpness": counted(std),
        "z2": counted(squared / variance),
        "moments": statistics.co_moments(variance, squared),
        "by_variance": statistics.binned(variance_bin, _VARIANCE_BINS, variance, squared),
        "by_mass": statistics.binned(mass_bin, _LEVELS),
    }


def _linear_error(image: Tensor, reference: Tensor, region: Tensor) -> float:
    """The mean squared error of a least-squares fit of the reference to the image's channels and a constant."""
    if image.shape[2:] != (size := reference.shape[2:]):
        image = F.interpolate(image.float(), size, mode=LINEAR_MODES[len(size)])
    known, products = image.shape[1] + 1, 0
    for inside, *maps in blocks(region[:, :1], image.to(region.device), reference):
        places = inside.flatten().nonzero()[:, 0]
        rows = torch.cat([each[0].reshape(each.shape[1], -1)[:, places].double() for each in (inside, *maps)])
        products = products + (rows @ rows.T).cpu().numpy()
    sums = np.asarray(products)
    covariance = (sums - np.outer(sums[0], sums[0]) / sums[0, 0]) / sums[0, 0]
    across = covariance[1:known, known:]
    explained = across.T @ np.linalg.pinv(covariance[1:known, 1:known], rcond=1e-10, hermitian=True) @ across
    return float(np.diagonal(covariance[known:, known:] - explained).mean())


def _uce(table: np.ndarray) -> float:
    table = table[:, table[0] > 0]
    centres = table[1] / table[0]
    groups = np.digitize(centres, np.linspace(centres[0], centres[-1], _UCE_BINS + 1)[1:-1])
    count, variance, error = statistics.merge_bins(table, groups)
    return float(np.abs(error - variance).sum() / count.sum())


def _coverage(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nominal and the observed share of voxels inside central intervals."""
    return np.linspace(0, 1, _LEVELS + 1), np.append(0, np.cumsum(table[0]) / table[0].sum())


def _similarity_map(mean: Tensor, reference: Tensor, data_range: float) -> Tensor:
    """SSIM in windows of seven voxels, along the axes that hold one. NaN where the window leaves the image."""
    similarity = np.full(mean.shape, np.nan, dtype=np.float32)
    thin = [axis for axis, side in enumerate(mean.shape) if axis < 2 or side < 7]
    if len(thin) < mean.ndim:
        first, second, out = (
            np.moveaxis(array, thin, range(len(thin)))
            for array in (mean.float().cpu().numpy(), reference.float().cpu().numpy(), similarity)
        )
        inside = (slice(3, -3),) * (mean.ndim - len(thin))
        rows, *others = first.shape[len(thin) :]
        step = max(_SSIM_VOXELS // math.prod(others), 32)
        for index, start in product(np.ndindex(first.shape[: len(thin)]), range(0, rows - 6, step)):
            slab = (*index, slice(start, start + step + 6))
            _, full = structural_similarity(first[slab], second[slab], data_range=data_range, full=True)
            out[slab][inside] = full[inside]
    return torch.from_numpy(similarity).to(mean.device)
