"""Image-to-image regression."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed.calibration.quality import LOG_VARIANCE
from uqmed.calibration.scales import best_power, moments_by_power
from uqmed.categorical import totals
from uqmed.errors import require_same_shape
from uqmed.inferers.blocks import blocks
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.metrics.continuous import ContinuousMetrics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics, mean_in
from uqmed.tasks.base import Bounds, Task, count_above

Case = Observation[ContinuousPrediction]


class Regression(Task[ContinuousPrediction]):
    """The interval is the prediction ± a calibrated factor × its reach. Quality is the PSNR.

    Args:
        foreground_level: Scales and intervals are fitted where the input exceeds this share of its range, with holes
            filled. ``None`` takes every voxel, as suits pictures with no background.
        data_range: For PSNR and SSIM. By default each reference's own.
        interval_power: The interval grows as the deviation to this power. At 1 all voxels are covered alike; below
            it, intervals are narrower on average, and cover the least certain voxels less often.
        failure_level: The PSNR below which a case has failed. None suits all data, and without one none is accepted.

    Example:
        >>> task = Regression(foreground_level=None, data_range=1.0, failure_level=25.0)
    """

    name = "regression"
    predicts = ContinuousPrediction
    default_methods = ("bayescap",)
    labels = "image"
    quality_name = "PSNR"
    quality_range = (-100.0, 100.0)
    headline = (
        *("psnr", "ssim", "correlation", "foreground_psnr", "foreground_linear_psnr"),
        *("foreground_z2", "uce_over_mse", "failure_expected_quality_auroc"),
    )
    detectors: ClassVar = {"mean_std": 1, LOG_VARIANCE: 1}
    grids: ClassVar = {"interval": np.geomspace(0.01, 1000, 2048)}
    loss_words: ClassVar = {"interval": "of the foreground's true values lie outside the interval"}

    def __init__(
        self,
        *,
        foreground_level: float | None = 0.08,
        data_range: float | None = None,
        interval_power: float = 0.8,
        failure_level: float | None = None,
    ) -> None:
        options = {"foreground_level": foreground_level, "data_range": data_range, "interval_power": interval_power}
        super().__init__(**options, failure_level=failure_level)
        self.failure_level = failure_level
        self._metrics = self._make_metrics()

    def _make_metrics(self) -> ContinuousMetrics:
        return ContinuousMetrics(self.options["foreground_level"], self.options["data_range"])

    def likelihood(self, output: Tensor, label: Tensor) -> Tensor:
        require_same_shape(output.shape, label.shape)
        return F.mse_loss(output, label) / 2

    def raw_quality(self, output: Tensor, label: Tensor) -> Tensor:
        require_same_shape(output.shape, label.shape)
        low, high = label.flatten(1).float().aminmax(dim=1)
        data_range = self.options["data_range"] or torch.where(high > low, high - low, 1.0)
        error = (output - label).flatten(1).square().mean(1)
        return (10 * torch.log10(data_range**2 / error)).clamp(*self.quality_range)

    def reach(self, prediction: ContinuousPrediction) -> Tensor:
        """The deviation, drawn towards its root mean square in the case, which keeps its unit."""
        std, power = prediction.std, self.options["interval_power"]
        typical = _mean_variance(std).sqrt().view(*std.shape[:2], *[1] * (std.ndim - 2))
        return (std / typical).pow_(power).mul_(typical)

    def _excesses(self, observation: Case) -> Tensor:
        region, prediction = self._metrics.foreground(observation), observation.prediction
        return (observation.reference - prediction.mean)[region].abs() / self.reach(prediction)[region]

    def scale_statistics(self, observation: Case) -> Statistics:
        region, prediction = self._metrics.foreground(observation), observation.prediction
        return moments_by_power((observation.reference - prediction.mean)[region], prediction.std[region])

    def scales(self, sums: Statistics) -> dict[str, float]:
        return dict(zip(("scale", "power"), best_power(sums), strict=True))

    def scores(self, prediction: ContinuousPrediction, images: Tensor) -> dict[str, Tensor]:
        std, mean = prediction.std.flatten(1), prediction.mean.flatten(1).float()
        low, high = mean.aminmax(dim=1)
        level = (mean.mean(1) - low) / (high - low).clamp_min(1e-30)
        return {
            "mean_std": std.mean(1),
            LOG_VARIANCE: _mean_variance(prediction.std).mean(1).log10(),
            "peak_std": std.amax(1).log10(),
            "brightness": level,
            "contrast": mean.std(1),
            "range": high - low,
        }

    def quality(self, observation: Case) -> float:
        return self._metrics.psnr(observation, self._metrics.whole(observation))

    def lead(self, observation: Case) -> float:
        if math.isnan(linear := self._metrics.linear_psnr(observation)):
            return linear
        return self._metrics.psnr(observation, self._metrics.foreground(observation)) - linear

    def bound_names(self, prediction: ContinuousPrediction) -> dict[str, str]:
        return {"interval": "interval"}

    def losses(self, observation: Case) -> dict[str, np.ndarray]:
        excesses = self._excesses(observation)
        return {"interval": count_above(excesses, self.grids["interval"]) / len(excesses)} if len(excesses) else {}

    def bounds(self, prediction: ContinuousPrediction, thresholds: Mapping[str, float]) -> Bounds:
        if "interval" not in thresholds:
            return Bounds()
        reach = self.reach(prediction).mul_(thresholds["interval"])
        return Bounds(prediction.mean - reach, reach.add_(prediction.mean))

    def achieved(self, observation: Case, bounds: Bounds) -> dict[str, float]:
        if bounds.lower is None or bounds.upper is None:
            return {}
        outside = (observation.reference < bounds.lower) | (observation.reference > bounds.upper)
        found = {}
        for prefix, region in (
            ("", self._metrics.whole(observation)),
            ("foreground_", self._metrics.foreground(observation)),
        ):
            if region.any():
                found[prefix + "coverage"] = 1 - int((outside & region).count_nonzero()) / int(region.count_nonzero())
                found[prefix + "width"] = mean_in(region, torch.sub, bounds.upper, bounds.lower)
        if "foreground_coverage" in found:
            found["loss_interval"] = 1 - found["foreground_coverage"]
        return found

    def metrics(self, scales: Mapping[str, float]) -> ContinuousMetrics:
        return self._metrics


def _mean_variance(std: Tensor) -> Tensor:
    """Of each case and channel."""
    return torch.stack([totals(block.square()) for (block,) in blocks(std)]).sum(0) / std[0, 0].numel()
