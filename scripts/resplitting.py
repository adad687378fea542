"""What the measuring scripts share: running cases once, and dividing their patients again and again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from sklearn.metrics import roc_auc_score

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.estimates import Estimates, expected_quality
from uqmed.calibration.examination import Examination
from uqmed.calibration.records import CaseRecord, case_weights, patient_losses, patient_numbers, signals_of
from uqmed.calibration.shift import BATCH_LEVEL, is_shifted
from uqmed.calibration.state import Thresholds
from uqmed.calibration.units import Units
from uqmed.data import Case
from uqmed.engines.calibrator import record_of
from uqmed.metrics.observation import Observation
from uqmed.model import UncertaintyModel
from uqmed.model.observing import observe
from uqmed.progress import tracked
from uqmed.workflow import Job

RESPLITS = 200

T = TypeVar("T")


class Damaged(NamedTuple):
    kind: str
    units: Units
    spoiled: list[int]  # the structures that were good and are now bad


def run_cases(job: Job, cases: Sequence[Case]) -> Iterator[tuple[CaseRecord, Observation]]:
    """Those that the model was not fitted on."""
    model, reader = job.ready_model(), job.get("reader")
    fitted = set(model.manifest.fitted_on)
    for case in tracked(cases, "Predicting"):
        sample = reader.sample(case, labelled=True)
        if sample.content not in fitted:
            observation, signals = observe(model, sample)
            yield replace(record_of(model, sample, observation, signals, losses=True), site=None), observation


def resplit(
    model: UncertaintyModel,
    records: Sequence[CaseRecord],
    calibration_patients: int,
    fitting_patients: int = 0,
    damaged: Sequence[Sequence[Damaged]] = (),
    resplits: int = RESPLITS,
) -> dict[str, str]:
    """Each figure's mean and standard error, over calibrations on some patients and tests on the others.

    Args:
        fitting_patients: Fit the estimates anew each time. With none the model's own are used.
        damaged: For each case, versions of it that are only ever tested.
    """
    estimates, patients = model.calibration.estimates, patient_numbers(records)
    rng, found = np.random.default_rng(0), defaultdict[str, list[float]](list)
    for _ in range(resplits):
        places = rng.permutation(patients.max() + 1)[patients] - fitting_patients
        is_tested = places >= calibration_patients
        if fitting_patients:
            estimates = Estimates.fit(_some(records, places < 0), (), model.task.quality_range)
        assert estimates is not None
        calibration, test = (
            [_judged(model, estimates, record) if fitting_patients else record for record in _some(records, chosen)]
            for chosen in ((places >= 0) & ~is_tested, is_tested)
        )
        grids = {name: model.task.grids[name.partition("_")[0]] for one in calibration + test for name in one.losses}
        rule = TriageRule(failure_threshold=model.task.failure_level)
        thresholds = Thresholds.fit(calibration, grids, estimates, Guarantee(), rule)
        figures = _of_bounds(thresholds, grids, test) | _of_triage(
            thresholds, estimates, test, _some(damaged, is_tested)
        )
        for name, value in (figures | _of_skill(estimates, calibration + test, rule)).items():
            found[name].append(value)
    return {
        name: f"{np.mean(values):.3f} ± {np.std(values) / len(values) ** 0.5:.3f}" for name, values in found.items()
    }


def _some(items: Sequence[T], is_chosen: np.ndarray) -> list[T]:
    return list(compress(items, is_chosen))


def _judged(model: UncertaintyModel, estimates: Estimates, record: CaseRecord) -> CaseRecord:
    assert record.examination and estimates.structures
    case = record.examination
    case = replace(case, verdicts=estimates.structures.judge(case.units, case.structures))
    return replace(record, examination=case, losses=record.losses | case.losses(model.task.grids))


def _several(records: Sequence[CaseRecord]) -> list[Examination]:
    return [one.examination for one in records if one.examination and len(one.examination.structures) > 1]


def _of_bounds(thresholds: Thresholds, grids: dict[str, np.ndarray], test: Sequence[CaseRecord]) -> dict[str, float]:
    """Means over the structures. A bound that is left out promises nothing."""
    found = defaultdict[str, list[float]](list)
    for name, losses in patient_losses(test).items():
        bound, kind = thresholds.bounds.get(name), name.partition("_")[0] if test[0].examination else name
        found[f"{kind}: given"].append(bound is not None)
        if bound:
            place = grids[name].searchsorted(bound.threshold)
            found[f"{kind}: mean loss"].append(losses[:, place].mean() if place < len(grids[name]) else 0)
    return {name: float(np.mean(values)) for name, values in found.items()}


def _units(records: Sequence[CaseRecord], expected: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What gets a decision, as (case, structure): whether it counts, and its expected and true quality."""
    if not (cases := _several(records)):
        verdicts = [one.examination and one.examination.verdicts for one in records]
        expected = np.where([bool(one and one.objections[0]) for one in verdicts], 0, expected)
        return np.ones((len(records), 1), bool), expected[:, None], np.array([[one.quality] for one in records])
    dice = np.array([case.units.truths.dice for case in cases if case.units.truths])
    return np.array([case.is_unit for case in cases]) & ~np.isnan(dice), np.array([c.expected for c in cases]), dice


def _of_triage(
    thresholds: Thresholds, estimates: Estimates, test: Sequence[CaseRecord], damaged: Sequence[Sequence[Damaged]]
) -> dict[str, float]:
    shift, triage, signals, patients = thresholds.shift, thresholds.triage, signals_of(test), patient_numbers(test)
    assert shift and triage
    of_cases = expected_quality(estimates, signals, _several(test))
    scores = shift.score(distances := shift.with_appearance(estimates.distances(signals), signals.appearance))
    flagged, far = is_shifted(shift.p_value(scores)).numpy(), shift.is_far(distances).numpy()
    is_void = shift.test_batch(scores.numpy(), of_cases, patients).p_value <= BATCH_LEVEL
    counts, expected, quality = _units(test, of_cases)
    turned = np.array(
        [bool(thresholds.orientation and thresholds.orientation.objection(one)) for one in signals.layouts]
    )
    accepted = triage.meets(expected) & ~(flagged | far | turned)[:, None] & (not is_void)
    failed, rows = quality < triage.rule.failure_threshold, np.nonzero(counts)[0]
    shares = {"flagged for shift": flagged[rows], "accepted": accepted[counts], "failed": failed[counts]}
    shares["failed and accepted"] = (failed & accepted)[counts]
    shares |= {"not flagged, but grossly unlike": (far & ~flagged)[rows], "taken for turned": turned[rows]}
    if test[0].examination:
        shares["called implausible"] = (expected == 0)[counts]
        shares["called implausible although good"] = ((expected == 0) & ~failed)[counts]
    figures = {name: float(np.average(each, weights=case_weights(patients[rows]))) for name, each in shares.items()}
    outcomes = defaultdict[str, list[bool]](list)
    for case, versions in zip(_several(test), damaged, strict=False):
        assert estimates.structures
        for kind, units, spoiled in versions:  # the check for shift is given no credit
            judged = Examination(case.structures, units, estimates.structures.judge(units, case.structures))
            outcomes[f"{kind}: to review"] += list((judged.is_unit & ~triage.meets(judged.expected))[spoiled])
            outcomes[f"{kind}: called implausible"] += list((judged.is_unit & (judged.expected == 0))[spoiled])
    figures |= {name: float(np.mean(each)) for name, each in sorted(outcomes.items()) if each}
    return figures | {"the batch was called shifted": is_void}


def _of_skill(estimates: Estimates, unseen: Sequence[CaseRecord], rule: TriageRule) -> dict[str, float]:
    if not (_several(unseen) and estimates.structures):
        return {}
    counts, expected, dice = _units(unseen, np.empty(0))
    if len(set(failed := dice[counts] < rule.failure_threshold)) < 2:
        return {}
    usual = np.broadcast_to(estimates.structures.usual_dice, dice.shape)
    scores = {"AUROC for failures": expected, "the same without features": usual}
    return {name: float(roc_auc_score(failed, -each[counts])) for name, each in scores.items()}


def show(title: str, figures: dict[str, object]) -> None:
    print(title)
    for name, value in figures.items():
        print(f"  {name:<56}{value:.3f}" if isinstance(value, float) else f"  {name:<56}{value}", flush=True)
