"""Maps of a restored image, in the units of its file."""

from dataclasses import replace

from uqmed.datasets.degraded import ScaledSample
from uqmed.handlers.maps import MapWriter
from uqmed.inferers import ContinuousPrediction
from uqmed.model.assessment import Assessment
from uqmed.tasks.base import Bounds


class RestoredMapWriter(MapWriter):
    """Undoes ``DegradedReader``'s scaling. Figures keep that scaling, so that cases in any units can be pooled."""

    def add(self, case: Assessment) -> None:
        sample, result, prediction = case.sample, case.result, case.result.distribution
        assert isinstance(sample, ScaledSample) and isinstance(prediction, ContinuousPrediction)
        units = sample.units
        mean, std = units.undo(prediction.mean), prediction.std * units.span.to(prediction.std)
        lower, upper, label = (
            None if maps is None else units.undo(maps) for maps in (result.lower, result.upper, case.observation.label)
        )
        result = replace(result, distribution=replace(prediction, mean=mean, std=std), bounds=Bounds(lower, upper))
        super().add(replace(case, result=result, observation=replace(case.observation, label=label)))
