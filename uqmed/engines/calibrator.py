"""The calibrate stage."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import repeat, zip_longest
from typing import TypeVar

import numpy as np
from ignite.engine import Engine
from monai.engines import Evaluator

from uqmed import processes
from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.autoencoder import thumbnails
from uqmed.calibration.records import CaseRecord, Signals
from uqmed.calibration.state import FEWEST_TO_ESTIMATE, Calibration, Estimates, Thresholds
from uqmed.data.wording import counted
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text
from uqmed.datasets.sample import BLANK, Sample
from uqmed.engines.predictions import KeptPredictions, batches_of, predict_together
from uqmed.errors import InputError
from uqmed.handlers.progress import Progress
from uqmed.inferers import Prediction
from uqmed.metrics.statistics import Statistics, total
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
        voxels_a_batch: Lets small cases run together, which is faster but changes the last bits of their results.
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
        self.voxels_a_batch = 0
        self._kept = KeptPredictions(model)

    def estimate(self, validation: Samples, training: Samples = ()) -> None:
        """Fit the scales, the expected quality and the shift detector. ``validation`` is read twice."""
        model, earlier = self.model, self.model.calibration
        listed = validation.data if isinstance(validation, CaseSet) else validation
        if self._keeps_stored(len({case.patient_id for case in listed})):
            return
        model.calibration, self._kept = Calibration(), KeptPredictions(model)
        try:
            found = self._each(validation, "Scaling", self._scale_statistics)
        finally:
            model.calibration = earlier
        patients = len({patient for patient, _ in found})
        if self._keeps_stored(patients) or not found:
            return
        scales = model.task.scales(total(sums for _, sums in found))
        model.calibration = Calibration(scales=scales)
        records = self._each(
            validation, "Estimating", lambda sample, found: self._record(sample, self._kept.scaled(sample) or found)
        )
        if patients >= FEWEST_TO_ESTIMATE:
            seen = self._each(training, "Describing the training images", self._describe, predicts=False)
            estimates = Estimates.fit(records, seen, model.task.quality_range)
            model.calibration = Calibration(scales=scales, estimates=estimates)
            records += seen
        model.note_fitted(records)
        self._say(f"Scales and estimates were fitted on {counted(patients, 'validation patient')}.")

    def _keeps_stored(self, patients: int) -> bool:
        if keeps := bool(self.model.calibration.estimates) and patients < _FEWEST_TO_REPLACE:
            self._say("The stored scales, quality estimate and shift detector are kept.")
        return keeps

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

    def _record(self, sample: Sample, prediction: Prediction | None) -> CaseRecord:
        return record_of(self.model, sample, *self.model.observe(sample, prediction))

    def _describe(self, sample: Sample, prediction: Prediction | None) -> CaseRecord:
        """The shift detectors learn from features alone, so no sample is drawn."""
        inputs = self.model.placed(sample.inputs)
        features = self.model.inferer.features(inputs, self.model.network).cpu().numpy()
        if not np.isfinite(features).all():
            raise InputError("The network gave NaN or infinite values. Check the image's intensities and the weights.")
        return CaseRecord(sample.patient_id, sample.content, Signals({}, features, thumbnails(inputs)))

    def _record_with_losses(self, sample: Sample, prediction: Prediction | None) -> tuple[CaseRecord, dict[str, str]]:
        """Also the kind of each bound that such a case has."""
        observation, signals = self.model.observe(sample, prediction)
        found = record_of(self.model, sample, observation, signals, losses=True)
        return found, self.model.task.bound_names(observation.prediction)

    def _scale_statistics(self, sample: Sample, prediction: Prediction | None) -> tuple[str, Statistics]:
        observation = self.model.observe(sample, self._kept.keep(sample, prediction))[0]
        return sample.patient_id, self.model.task.scale_statistics(observation)

    def _predicted(self, samples: Samples) -> Iterator[tuple[Sample | Unreadable, Prediction | None]]:
        for batch in batches_of(samples, self.voxels_a_batch):
            together = len(batch) > 1 and batch[-1] not in self._kept
            yield from zip_longest(batch, predict_together(self.model, batch) if together else ())

    def _each(
        self, samples: Samples, title: str, measure: Callable[[Sample, Prediction | None], T], *, predicts: bool = True
    ) -> list[T]:
        """What ``measure`` gives for all processes' cases. A bad file is passed over, while a bad tensor raises."""
        results: list[T] = []
        if are_files := isinstance(samples, CaseSet):
            samples = CaseSet(processes.share(samples.data), samples.reader, labelled=samples.labelled)

        def step(engine: Engine, pair: tuple[Sample | Unreadable, Prediction | None]) -> None:
            sample, prediction = pair
            if isinstance(sample, Unreadable):
                self.problems[sample.case_id] = sample.message
                return
            try:
                results.append(measure(sample, prediction))
            except Exception as error:
                if not are_files:
                    raise
                self.problems[sample.case_id] = failure_text(error)

        if samples:
            Evaluator(
                self.model.device,
                self._predicted(samples) if predicts else zip(samples, repeat(None)),
                epoch_length=len(samples) if isinstance(samples, Sized) else None,
                iteration_update=step,
                val_handlers=[Progress(title)],
                decollate=False,
            ).run()
        parts = processes.gathered((results, self.problems))
        self.problems = {case: cause for _, problems in parts for case, cause in problems.items()}
        return [result for some, _ in parts for result in some]

    def _say(self, note: str) -> None:
        self.notes.append(note)
        logger.info(note)
