"""The calibrate stage."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from uqmed import processes
from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.appearance import sketch
from uqmed.calibration.estimates import FEWEST_TO_ESTIMATE, Estimates
from uqmed.calibration.records import CaseRecord, Signals
from uqmed.calibration.state import Calibration, Thresholds
from uqmed.datasets.cases import CaseSet, Unreadable
from uqmed.datasets.sample import Sample
from uqmed.engines.admission import ScoredCase, joined_by_image, judge_stored_masks, require_no_slices, unseen
from uqmed.engines.kept import KeptPredictions
from uqmed.engines.predictions import batches_of, predict_together
from uqmed.engines.workers import in_workers, workers_for
from uqmed.errors import InputError, counted
from uqmed.inferers import AsStoredInferer, Prediction
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics, total
from uqmed.model import UncertaintyModel
from uqmed.model.observing import Predicted, examine, observe, predict, require_finite
from uqmed.progress import tracked
from uqmed.structures import Structures

logger = logging.getLogger(__name__)

T = TypeVar("T")
Samples = Iterable[Sample | Unreadable]

# Below this, estimates from more patients elsewhere are the better ones.
_FEWEST_TO_REPLACE = 10


class Calibrator:
    """Fits scales and estimates on some patients, and then thresholds on others.

    A setting that ``guarantee`` or ``triage`` leaves open stays as the model was calibrated before.

    Args:
        scratch_dir: Where validation predictions wait for their scales. By default the folder for temporary files.

    Attributes:
        problems: The cases that could not be read or scored.
        notes: What was chosen.
        voxels_a_batch: Lets small cases run together, which is faster but changes the last bits of their results.
        num_workers: The processes that share the cases, for stored predictions.
    """

    ENOUGH_TRAINING_CASES = 600  # for the shift detector

    def __init__(
        self,
        model: UncertaintyModel,
        guarantee: Guarantee | None = None,
        triage: TriageRule | None = None,
        scratch_dir: Path | None = None,
    ) -> None:
        self.model = model
        earlier = model.calibration.thresholds
        self.guarantee = (guarantee or Guarantee()).after(earlier.guarantee if earlier else None)
        self.triage = (triage or TriageRule()).after(earlier.triage.rule if earlier and earlier.triage else None)
        model.task.check_failure_threshold(triage.failure_threshold if triage else None)
        if self.triage.failure_threshold is None:
            self.triage = self.triage.model_copy(update={"failure_threshold": model.task.failure_level})
        self.problems: dict[str, Unreadable] = {}
        self.notes: list[str] = []
        self.voxels_a_batch = 0
        self.num_workers = 0
        self._kept = KeptPredictions(scratch_dir)

    def estimate(self, validation: Samples, training: Samples = ()) -> None:
        """Fit the scales, the expected quality and the shift detector. ``validation`` is read twice."""
        with closing(self._kept):
            self._estimate(validation, training)

    def _estimate(self, validation: Samples, training: Samples) -> None:
        model, earlier = self.model, self.model.calibration
        listed = validation.data if isinstance(validation, CaseSet) else validation
        if self._keeps_stored(len({case.patient_id for case in listed})):
            return
        model.calibration = Calibration()
        try:
            found = self._each(validation, "Scaling", self._scale_statistics)
        finally:
            model.calibration = earlier
        patients = len({patient for patient, _ in found})
        if self._keeps_stored(patients) or not found:
            return
        scales = model.task.scales(total(sums for _, sums in found))
        model.calibration = Calibration(scales=scales)
        cases = joined_by_image(self._each(validation, "Estimating", self._scored), self._say)
        patients = len({case.record.patient_id for case in cases})
        if patients >= FEWEST_TO_ESTIMATE:
            seen = self._each(training, "Describing the training images", self._describe, predicts=False)
            records = [case.record for case in cases if not np.isnan(case.record.quality)]
            if len(records) < FEWEST_TO_ESTIMATE:
                raise InputError("Too few validation cases have the model's structures annotated. Check their names.")
            estimates = Estimates.fit(records, [case.record for case in seen], model.task.quality_range)
            model.calibration = Calibration(scales=scales, estimates=estimates)
            cases += seen
        hashes = (name for case in cases for name in case.hashes)
        model.manifest = model.manifest.with_fitted(hashes, (case.person for case in cases))
        self._say(f"Scales and estimates were fitted on {counted(patients, 'validation patient')}.")

    def _keeps_stored(self, patients: int) -> bool:
        if keeps := has_estimates(self.model.calibration, self.model.task.structures) and patients < _FEWEST_TO_REPLACE:
            self._say("The stored scales, quality estimate and shift detector are kept.")
        return keeps

    def set_thresholds(self, calibration: Samples, source: str = "") -> Thresholds:
        """``source`` is the data's name, which each promise gives."""
        model, before = self.model, set(self.problems)
        cases = self._each(calibration, "Calibrating", partial(self._scored, losses=True))
        self._require_sound(cases)
        grids = {name: model.task.grids[kind] for case in cases for name, kind in case.bounds.items()}
        doubts = [] if model.inferer.runs_network else judge_stored_masks(cases)
        cases = unseen(joined_by_image(cases, self._say), model.manifest, self._say)
        # To leave out the cases that the model cannot score would leave out the hardest.
        worst = {name: np.ones(len(grid)) for name, grid in grids.items()}
        sites = {case.case_id: case.site for case in getattr(calibration, "data", ())}
        failed = [one for name, one in self.problems.items() if name not in before]
        records = [case.record for case in cases]
        records += [CaseRecord(one.patient_id, None, site=sites[one.case_id], losses=worst) for one in failed]
        thresholds = Thresholds.fit(records, grids, model.calibration.estimates, self.guarantee, self.triage, source)
        thresholds = thresholds.model_copy(update={"warnings": [*doubts, *thresholds.warnings]})
        model.calibration = model.calibration.model_copy(update={"thresholds": thresholds})
        model.note(calibrated_on=sorted({name for case in cases for name in case.hashes}))
        self._say(f"Thresholds were set on {counted(thresholds.patients, 'calibration patient')}.")
        if failed:
            self._say(f"Counted as the worst, as the model could not score them: {counted(len(failed), 'case')}.")
        for warning in thresholds.warnings:
            logger.warning(warning)
        return thresholds

    def _require_sound(self, cases: Sequence[ScoredCase]) -> None:
        if unusable := [one for one in self.problems.values() if one.is_files_fault or not cases]:
            causes = "".join(f"\nCase {one.case_id}: {one.message}" for one in unusable)
            cure = "so nothing was calibrated. Mend or remove them."
            raise InputError(f"{counted(len(unusable), 'case')} cannot be used, {cure}{causes}")
        if not cases:
            raise InputError("There is no case to calibrate on.")
        require_no_slices(cases)

    def _scored(self, sample: Sample, prediction: Prediction | None, *, losses: bool = False) -> ScoredCase:
        observation, signals = observe(self.model, sample, self._kept.scaled(sample, self.model.inferer) or prediction)
        record = record_of(self.model, sample, observation, signals, losses=losses)
        bits = "" if sample.person or not sample.has_image else sketch(sample.image)
        names = self.model.task.bound_names(observation.prediction)
        names |= record.examination.bound_names if record.examination else {}
        return ScoredCase(record, sample.hashes, sample.person, bits, names)

    def _describe(self, sample: Sample, prediction: Prediction | None) -> ScoredCase:
        """The shift detectors learn from features alone, so no sample is drawn."""
        if sample.outputs is not None and isinstance(self.model.inferer, AsStoredInferer):
            features = self.model.inferer.features_of(sample.outputs).numpy()
        else:
            inputs = self.model.for_inferer(sample.inputs)
            features = self.model.inferer.features(inputs, self.model.network).cpu().numpy()
        require_finite(features)
        signals = Signals({}, features, features[:, :0])
        return ScoredCase(CaseRecord(sample.patient_id, signals), sample.hashes, sample.person, "", {})

    def _scale_statistics(self, sample: Sample, prediction: Prediction | None) -> tuple[str, Statistics]:
        observation = observe(self.model, sample, self._keep(sample, predict(self.model, sample, prediction)))[0]
        return sample.patient_id, self.model.task.scale_statistics(observation)

    def _keep(self, sample: Sample, predicted: Predicted) -> Predicted:
        if self.model.inferer.runs_network:
            self._kept.keep(sample, predicted)
        return predicted

    def _predicted(self, samples: Samples) -> Iterator[tuple[Sample | Unreadable, Prediction | None]]:
        for batch in batches_of(samples, self.voxels_a_batch):
            together = len(batch) > 1 and batch[-1] not in self._kept
            yield from zip_longest(batch, predict_together(self.model, batch) if together else ())
            batch.clear()  # before the next is read

    @torch.no_grad()
    def _each(
        self, samples: Samples, title: str, measure: Callable[[Sample, Prediction | None], T], *, predicts: bool = True
    ) -> list[T]:
        """What ``measure`` gives for all processes' cases. A bad file is noted, while a bad tensor raises."""
        if are_files := isinstance(samples, CaseSet):
            samples = CaseSet(processes.share(samples.data), samples.reader, labelled=samples.labelled)

        def attempt(sample: Sample | Unreadable, prediction: Prediction | None = None) -> T | Unreadable:
            try:
                return sample if isinstance(sample, Unreadable) else measure(sample, prediction)
            except Exception as error:
                if not are_files:
                    raise
                return Unreadable.of(sample, error)  # type: ignore[arg-type]

        outcomes: Iterable[T | Unreadable]
        if isinstance(samples, CaseSet) and (count := workers_for(self.model, self.num_workers, len(samples))):
            outcomes = in_workers(lambda index: attempt(samples[index]), range(len(samples)), count)
        else:
            outcomes = starmap(attempt, self._predicted(samples)) if predicts else map(attempt, samples)
        results: list[T] = []
        if isinstance(samples, CaseSet):
            outcomes = (outcome for _, outcome in zip(tracked(samples.data, title), outcomes, strict=True))
        for outcome in outcomes:
            if isinstance(outcome, Unreadable):
                self.problems[outcome.case_id] = outcome
            else:
                results.append(outcome)
        parts = processes.gathered((results, self.problems))
        self.problems = {case: cause for _, problems in parts for case, cause in problems.items()}
        return [result for some, _ in parts for result in some]

    def _say(self, note: str) -> None:
        self.notes.append(note)
        logger.info(note)


def has_estimates(calibration: Calibration | None, structures: Structures | None) -> bool:
    """Whether it holds all that is fitted on validation patients. Format 1 knew nothing of single structures."""
    if not (estimates := calibration and calibration.estimates):
        return False
    lesions = {index for index in structures.judged if structures[index].is_lesion} if structures else set()
    needs_more = len(structures or ()) > 1 or lesions
    return not needs_more or bool(estimates.structures and lesions <= estimates.structures.lesions.keys())


def record_of(
    model: UncertaintyModel, sample: Sample, observation: Observation, signals: Signals, *, losses: bool = False
) -> CaseRecord:
    """What calibration keeps of a case: numbers, and no map."""
    examination = next(iter(examine(model, observation, signals)), None)
    if losses and examination and examination.objection:
        raise InputError(examination.objection)
    of_units = examination.losses(model.task.grids) if losses and examination else {}
    return CaseRecord(
        patient_id=sample.patient_id,
        signals=signals,
        spatial_dims=observation.prediction.spatial_dims,
        site=sample.site,
        quality=float("nan") if sample.label is None else model.task.quality(observation),
        losses=model.task.losses(observation) | of_units if losses else {},
        lead=model.task.lead(observation) if losses else np.nan,
        truth=model.task.truth(observation),
        is_networks_own=observation.is_networks_own,
        examination=examination,
    )
