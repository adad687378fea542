"""The calibrate stage."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ignite.engine import Engine
from monai.engines import Evaluator

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.records import CaseRecord
from uqmed.calibration.state import FEWEST_TO_ESTIMATE, Calibration, Estimates, Thresholds
from uqmed.data.wording import counted
from uqmed.datasets.cases import Unreadable, failure_text
from uqmed.datasets.sample import BLANK, Sample
from uqmed.errors import InputError
from uqmed.handlers.progress import Progress
from uqmed.metrics.statistics import total
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import record_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
Samples = Iterable[Sample | Unreadable]

# Below this, estimates from more patients elsewhere are the better ones.
_FEWEST_TO_REPLACE = 10


class Calibrator:
    """Fits scales and estimates on some patients, and then thresholds on others.

    Attributes:
        problems: Why each case that was passed over could not be used.
        notes: What was chosen.
    """

    ENOUGH_TRAINING_CASES = 600  # for the shift detector

    def __init__(
        self, model: UncertaintyModel, guarantee: Guarantee | None = None, triage: TriageRule | None = None
    ) -> None:
        self.model = model
        self.guarantee = guarantee or Guarantee()
        self.triage = triage or TriageRule()
        self.problems: dict[str, str] = {}
        self.notes: list[str] = []

    def estimate(self, validation: Samples, training: Samples = ()) -> None:
        """Fit the scales, the expected quality and the shift detector. ``validation`` is read twice."""
        model, earlier = self.model, self.model.calibration
        model.calibration = Calibration()
        try:
            found = self._each(validation, "Scaling", lambda case: (case.patient_id, self._scale_statistics(case)))
        finally:
            model.calibration = earlier
        patients = len({patient for patient, _ in found})
        if earlier.estimates and patients < _FEWEST_TO_REPLACE:
            self._say("The stored scales, quality estimate and shift detector are kept.")
            return
        if not found:
            return
        scales = model.task.scales(total(sums for _, sums in found))
        model.calibration = Calibration(scales=scales)
        records = self._each(validation, "Estimating", self._record)
        if patients >= FEWEST_TO_ESTIMATE:
            seen = self._each(training, "Describing the training images", self._record)
            estimates = Estimates.fit(records, seen, model.task.quality_range)
            model.calibration = Calibration(scales=scales, estimates=estimates)
            records += seen
        model.note_fitted(records)
        self._say(f"Scales and estimates were fitted on {counted(patients, 'validation patient')}.")

    def set_thresholds(self, calibration: Samples) -> Thresholds:
        model = self.model
        found = self._each(calibration, "Calibrating", self._record_with_losses)
        records = self._unseen([case for case, _ in found])
        grids = {name: model.task.grids[kind] for name, kind in found[0][1].items()}
        thresholds = Thresholds.fit(records, grids, model.calibration.estimates, self.guarantee, self.triage)
        model.calibration = model.calibration.model_copy(update={"thresholds": thresholds})
        model.note(calibrated_on=sorted({case.content for case in records} - {BLANK}))
        self._say(f"Thresholds were set on {counted(thresholds.patients, 'calibration patient')}.")
        for warning in thresholds.warnings:
            logger.warning(warning)
        return thresholds

    def _unseen(self, records: Sequence[CaseRecord]) -> list[CaseRecord]:
        """A patient whom the model was fitted on would make the thresholds too tight."""
        if not records:
            causes = "".join(f"\nCase {case}: {cause}" for case, cause in list(self.problems.items())[:5])
            raise InputError(f"There is no case to calibrate on.{causes}")
        fitted = set(self.model.manifest.fitted_on)
        seen = {case.patient_id for case in records if case.content in fitted}
        seen |= self.model.fitted_patients & {case.patient_id for case in records}
        kept = [case for case in records if case.patient_id not in seen]
        if not kept:
            raise InputError(
                "The model was fitted on the images of every calibration patient, so they can give no guarantee. "
                "Calibrate on patients that it has not seen."
            )
        if seen:
            cases, patients = counted(len(records) - len(kept), "case"), counted(len(seen), "patient")
            self._say(f"Left out of calibration, as the model was fitted on their images: {cases} of {patients}.")
        return kept

    def _record(self, sample: Sample) -> CaseRecord:
        return record_of(self.model, sample, *self.model.observe(sample))

    def _record_with_losses(self, sample: Sample) -> tuple[CaseRecord, dict[str, str]]:
        """Also the kind of each bound that such a case has."""
        observation, signals = self.model.observe(sample)
        found = record_of(self.model, sample, observation, signals, losses=True)
        return found, self.model.task.bound_names(observation.prediction)

    def _scale_statistics(self, sample: Sample) -> Any:
        return self.model.task.scale_statistics(self.model.observe(sample)[0])

    def _each(self, samples: Samples, title: str, measure: Callable[[Sample], T]) -> list[T]:
        results: list[T] = []

        def step(engine: Engine, sample: Sample | Unreadable) -> None:
            if isinstance(sample, Unreadable):
                self.problems[sample.case_id] = sample.message
                return
            try:
                results.append(measure(sample))
            except Exception as error:
                if sample.grid is None:  # no file, so a program is there to catch it
                    raise
                self.problems[sample.case_id] = failure_text(error)

        if samples:
            handlers = [Progress(title)]
            Evaluator(self.model.device, samples, iteration_update=step, val_handlers=handlers, decollate=False).run()
        return results

    def _say(self, note: str) -> None:
        self.notes.append(note)
        logger.info(note)
