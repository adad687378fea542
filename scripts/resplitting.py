"""What the measuring scripts share: running cases once, and dividing their patients again and again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.records import CaseRecord, case_weights, patient_losses, patient_numbers, signals_of
from uqmed.calibration.shift import BATCH_LEVEL, is_shifted
from uqmed.calibration.state import Thresholds
from uqmed.data import Case
from uqmed.engines.calibrator import record_of
from uqmed.metrics.observation import Observation
from uqmed.model import UncertaintyModel
from uqmed.model.observing import observe
from uqmed.progress import tracked
from uqmed.workflow import Job

RESPLITS = 200


def run_cases(job: Job, cases: Sequence[Case]) -> Iterator[tuple[CaseRecord, Observation]]:
    """Those that the model was not fitted on."""
    model, reader = job.ready_model(), job.get("reader")
    fitted = set(model.manifest.fitted_on)
    for case in tracked(cases, "Predicting"):
        sample = reader.sample(case, labelled=True)
        if sample.content not in fitted:
            observation, signals = observe(model, sample)
            yield replace(record_of(model, sample, observation, signals, losses=True), site=None), observation


def resplit(model: UncertaintyModel, records: Sequence[CaseRecord], calibration_patients: int) -> dict[str, str]:
    """Each figure's mean and standard error, over calibrations on some patients and tests on the others."""
    estimates, patients = model.calibration.estimates, patient_numbers(records)
    assert estimates is not None
    grids = {name: model.task.grids[name.partition("_")[0]] for record in records for name in record.losses}
    signals, rule = signals_of(records), TriageRule(failure_threshold=model.task.failure_level)
    expected, distances = estimates.quality.expect(signals.scores).numpy(), estimates.distances(signals)
    failed = np.array([record.quality for record in records]) < rule.failure_threshold
    rng, found = np.random.default_rng(0), defaultdict[str, list[float]](list)
    for _ in range(RESPLITS):
        tested = rng.permutation(patients.max() + 1)[patients] >= calibration_patients
        calibration, test = (
            [r for r, is_test in zip(records, tested, strict=True) if is_test == side] for side in (False, True)
        )
        thresholds = Thresholds.fit(calibration, grids, estimates, Guarantee(), rule)
        shift, triage = thresholds.shift, thresholds.triage
        assert shift and triage
        for name, losses in patient_losses(test).items():
            # A bound that is left out promises nothing, and counts as the one that is always true.
            bound = thresholds.bounds.get(name)
            found[f"{name}: given"].append(bound is not None)
            place = grids[name].searchsorted(bound.threshold if bound else np.inf)
            found[f"{name}: mean loss"].append(losses[:, place].mean() if place < len(grids[name]) else 0)
        scores = shift.score(shift.with_appearance(distances, signals.appearance))[tested]
        flagged = is_shifted(shift.p_value(scores)).numpy()
        is_void = shift.test_batch(scores.numpy(), expected[tested], patients[tested]).p_value <= BATCH_LEVEL
        accepted = ~flagged & (expected[tested] >= (triage.accept_from or np.inf)) & (not is_void)
        shares = {"flagged for shift": flagged, "accepted": accepted, "failed": failed[tested]}
        for name, cases in (shares | {"failed and accepted": failed[tested] & accepted}).items():
            found[name].append(np.average(cases, weights=case_weights(patients[tested])))
        found["the batch was called shifted"].append(is_void)
    return {
        name: f"{np.mean(values):.3f} ± {np.std(values) / len(values) ** 0.5:.3f}" for name, values in found.items()
    }


def show(title: str, figures: dict[str, object]) -> None:
    print(title)
    for name, value in figures.items():
        print(f"  {name:<56}{value:.3f}" if isinstance(value, float) else f"  {name:<56}{value}", flush=True)
