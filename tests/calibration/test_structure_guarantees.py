"""Simulated patients whose structures all fail together, which is the worst case for each promise."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.special import expit

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.examination import Examination
from uqmed.calibration.lesions import LesionRule, found_at
from uqmed.calibration.records import CaseRecord, Signals
from uqmed.calibration.state import Estimates, Thresholds
from uqmed.calibration.units import Candidates, Truths, Units, Verdicts
from uqmed.structures import Structures
from uqmed.structures.shapes import COLUMNS, Space
from uqmed.tasks import Segmentation

COUNT, TRIALS = 6, 150
STRUCTURES, SPACE = Structures.numbered(COUNT), Space((9, 9, 9), np.eye(4))
GRIDS = {kind: grid[::6] for kind, grid in Segmentation.grids.items()} | {"dice": np.linspace(-6, 6, 241)}
RULE = TriageRule(failure_threshold=0.7)


def patient(rng, presence):
    sign, luck = rng.normal(size=2)
    absent = np.where((rng.random(COUNT) < presence) | (np.arange(COUNT) == rng.integers(COUNT)), 0, np.nan)
    dice = expit(1.6 + 0.3 * sign + 0.8 * luck + 0.01 * rng.normal(size=COUNT)) + absent
    shapes = np.zeros((COUNT, len(COLUMNS))) + absent[:, None]
    truths = Truths(np.ones(COUNT, bool), dice, dice, shapes, np.outer(10 * (1 - dice), np.ones(4)))
    units = Units(shapes, {"soft_dice": np.full(COUNT, sign)}, SPACE, True, truths=truths)
    signals = Signals({"doubt": np.array([sign])}, *rng.normal(size=(2, 1, 3)))
    return CaseRecord(str(luck), signals, 3, quality=np.nanmean(dice), examination=Examination(STRUCTURES, units))


@cache
def population(presence):
    rng, judged = np.random.default_rng(0), []
    estimates = Estimates.fit([patient(rng, presence) for _ in range(30)], [], (0, 1))
    for record in (patient(rng, presence) for _ in range(600)):
        case = replace(record.examination, verdicts=estimates.structures.judge(record.examination.units, STRUCTURES))
        judged.append(replace(record, examination=case, losses=case.losses(GRIDS)))
    return estimates, judged


def as_patients(record):
    """The mistake: each structure as a patient of its own."""
    case = record.examination
    for index in np.flatnonzero(case.units.is_found):
        dice = np.where(np.arange(COUNT) == index, case.units.truths.dice, np.nan)
        own = replace(case, units=replace(case.units, truths=replace(case.units.truths, dice=dice)))
        losses = {name: each for name, each in record.losses.items() if name.endswith(f"_{index + 1}")}
        yield replace(record, patient_id=f"{record.patient_id} {index}", examination=own, losses=losses)


def calibrations(presence, patients, trials=TRIALS, split=lambda record: [record]):
    (estimates, records), rng = population(presence), np.random.default_rng(1)
    grids = {name: GRIDS[kind] for name, kind in records[0].examination.bound_names.items()}
    for _ in range(trials):
        chosen = [part for index in rng.choice(len(records), patients, replace=False) for part in split(records[index])]
        yield Thresholds.fit(chosen, grids, estimates, Guarantee(), RULE)


def risks(presence, fitted):
    """For each calibration, the population's share of wrong lower bounds, wrong margins and accepted failures."""
    cases = [record.examination for record in population(presence)[1]]
    logit, scale, margins = (
        np.array([getattr(case.verdicts, name) for case in cases]) for name in ("logit", "logit_scale", "margin_scales")
    )
    dice = np.array([case.units.truths.dice for case in cases])
    found = []
    for thresholds in fitted:
        reach, factor = (
            np.array([thresholds.bounds[f"{kind}_{index + 1}"].threshold for index in range(COUNT)])
            for kind in ("dice", "margin")
        )
        wrong = (
            dice < expit(logit - reach * scale),
            10 * (1 - dice) > factor * margins.min(2),
            (dice < 0.7) & thresholds.triage.meets(expit(logit)),
        )
        found.append([(each.sum(1) / (~np.isnan(dice)).sum(1)).mean() for each in wrong])
    return np.mean(found, axis=0), np.std(found, axis=0) / len(found) ** 0.5


@pytest.mark.parametrize(("presence", "is_shared"), [(1.0, False), (0.4, True)])
def test_lower_bounds_margins_and_triage_keep_their_promises_and_are_not_far_below(presence, is_shared):
    fitted = list(calibrations(presence, 24))
    assert {bound.is_shared for bound in fitted[0].bounds.values()} == {is_shared}
    risk, error = risks(presence, fitted)
    assert (risk <= np.array([0.1, 0.1, 0.05]) + 2 * error).all() and (risk > [0.05, 0.05, 0.02]).all()


def test_counting_structures_as_patients_would_break_the_promise_of_triage():
    risk, error = risks(1.0, calibrations(1.0, 24, 100, as_patients))
    assert risk[2] > 0.05 + 2 * error[2]


def test_the_reported_lower_bound_and_margins_are_those_whose_losses_were_calibrated():
    (thresholds,) = calibrations(1.0, 24, 1)
    values, wrong = thresholds.for_site(None), 0
    for case in (record.examination for record in population(1.0)[1][:100]):
        achieved, truths = case.achieved(values), case.units.truths
        assert achieved["loss_dice_2"] == (truths.dice[1] < case.dice_lower(1, values))
        assert achieved["loss_margin_2"] == (truths.distances[1, 2:] > case.margins(1, values)).any()
        wrong += achieved["loss_dice_2"]
    assert wrong


def lesions(rng, count=6):
    """A patient's candidates are all alike. Each true one covers a lesion, but for 2% of patients."""
    logits = np.full(count, rng.normal(1, 1.5))
    is_true = np.full(count, rng.random() < expit(logits[0]))
    covers = np.eye(count)[:, is_true] * (rng.random() > 0.02)
    return Candidates({}, np.ones(count), np.zeros((count, 3)), np.ones(count, bool), is_true, covers), logits


@pytest.mark.parametrize("are_candidates_patients", [False, True])
def test_few_candidates_are_false_and_kept_unless_they_are_counted_as_patients(are_candidates_patients):
    rng, risk = np.random.default_rng(0), []
    everyone = [lesions(rng) for _ in range(4000)]
    false = np.array([-np.inf if found.is_true[0] else logits[0] for found, logits in everyone])
    for _ in range(300):
        cases = [(*everyone[index], index) for index in rng.choice(4000, 24, replace=False)]
        if are_candidates_patients:
            cases = [(*case[:2], number) for number, case in enumerate(cases * 6)]
        risk.append((false >= LesionRule.fit(cases, 0.05).keep_from).mean())
    assert (np.mean(risk) > 0.05 + 2 * np.std(risk) / 300**0.5) == are_candidates_patients and np.mean(risk) > 0.03


def test_the_share_of_missed_lesions_keeps_to_alpha():
    rng, structures, records = np.random.default_rng(0), Structures.numbered(1), []
    for found, logits in (lesions(rng) for _ in range(2000)):
        nothing, shapes = np.full(1, np.nan), np.zeros((1, len(COLUMNS)))
        units = Units(shapes, {}, SPACE, True, {0: found}, Truths(nothing, nothing, nothing, shapes, np.ones((1, 4))))
        case = Examination(structures, units, Verdicts([""], nothing, nothing, nothing, np.ones((1, 2)), {0: logits}))
        if losses := case.losses({"missed": GRIDS["dice"]}):
            records.append((losses["missed"], found_at(found, logits)))
    levels, risk = np.array([each for _, each in records]), []
    for _ in range(300):
        place = Guarantee().first_safe(np.array([records[index][0] for index in rng.choice(len(records), 39)]))
        risk.append(np.isinf(levels).mean() if place is None else (levels < -GRIDS["dice"][place]).mean())
    assert 0.07 < np.mean(risk) <= 0.1 + 2 * np.std(risk) / 300**0.5
