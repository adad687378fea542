"""Regression from a degraded image to the clean one."""

from torch import Tensor

from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.metrics import regions
from uqmed.metrics.continuous import ContinuousMetrics
from uqmed.metrics.observation import Observation
from uqmed.tasks.regression import Regression

# Stands for a missing voxel in a case's image, whose known voxels run from 0 to 1. The report shows it as black.
HOLE = -0.01


class Restoration(Regression):
    """Where an image has holes, they are its foreground.

    The known voxels are copied without error, so an interval could cover most of the image and none of the holes.

    Example:
        >>> task = Restoration(data_range=1.0)
    """

    name = "restoration"

    def _make_metrics(self) -> ContinuousMetrics:
        return _HoleMetrics(self.options["foreground_level"], self.options["data_range"])


class _HoleMetrics(ContinuousMetrics):
    def foreground(self, observation: Observation[ContinuousPrediction]) -> Tensor:
        holes = (observation.image == HOLE).all(1, keepdim=True)
        if not holes.any():
            return super().foreground(observation)
        # The input cannot tell which holes lie in the background, but the image that is made from it can.
        filled = observation.prediction.mean
        return (
            self.whole(observation)
            & holes.to(filled.device)
            & regions.foreground(filled, filled.shape[2:], self.foreground_level)
        )
