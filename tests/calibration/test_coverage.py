"""Each guarantee, by simulation.

A fixed population of patients stands for all new ones. Calibration sets are drawn from it with replacement, so the
true risk of a threshold is known exactly: it is the population's mean loss there.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.predictions import regressed, segmented
from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.records import CaseRecord, Signals, patient_losses
from uqmed.calibration.state import Thresholds
from uqmed.tasks import Regression, Segmentation

ALPHA = 0.1
NOTHING = Signals({}, *[np.zeros((1, 0))] * 2)
PATIENTS = 120
TASKS = {"interval": Regression()} | dict.fromkeys(("outer", "inner", "volume"), Segmentation())

every_bound = pytest.mark.parametrize("bound", TASKS)


def simulated_slice(task, hardness, generator):
    """How wrong the model is depends on the patient far more than on the slice, and the model does not know."""
    noise = torch.randn(1, 1, 48, generator=generator)
    if isinstance(task, Regression):
        return regressed(0 * noise, np.exp(hardness) * (1 + 0.05 * noise))
    label = torch.arange(48).view(1, 1, 48) < 4
    return segmented(4 * hardness + 0.2 * noise + 0.5 * label, label)


@cache
def population(task):
    """Each patient's slices, and the losses of each. Unusual patients have fewer slices."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.randn(PATIENTS, generator=generator).tolist()
    slices = [
        [simulated_slice(task, level, generator) for _ in range(12 if abs(level) < 0.7 else 6)] for level in levels
    ]
    return slices, [[task.losses(case) for case in cases] for cases in slices]


@cache
def true_losses(bound):
    """(patient, threshold), without the code under test."""
    return np.array([np.mean([each[bound] for each in losses], axis=0) for losses in population(TASKS[bound])[1]])


@cache
def records(bound, patient, place, site):
    """``place`` makes a patient who is drawn twice count as two."""
    losses = population(TASKS[bound])[1][patient]
    return [CaseRecord(f"{site}-{place}", NOTHING, site=site, losses={bound: each[bound]}) for each in losses]


def cohort(bound, patients, site=None):
    return [record for place, patient in enumerate(patients) for record in records(bound, patient, place, site)]


def losses_of_new_patients(bound, guarantee, patients, draws):
    """(patient, draw): the loss of the whole population under each calibration set's threshold."""
    sets = np.random.default_rng(1).integers(PATIENTS, size=(draws, patients))
    return true_losses(bound)[:, [guarantee.first_safe(patient_losses(cohort(bound, each))[bound]) for each in sets]]


def assert_at_most(values, limit):
    assert np.mean(values) <= limit + 3 * np.std(values) / np.sqrt(len(values))


def fit(bound, cases, guarantee):
    return Thresholds.fit(cases, {bound: TASKS[bound].grids[bound]}, None, guarantee, TriageRule())


@every_bound
def test_the_mean_loss_of_new_patients_is_at_most_alpha_and_not_far_below(bound):
    risks = losses_of_new_patients(bound, Guarantee(alpha=ALPHA), patients=20, draws=200).mean(0)
    assert_at_most(risks, ALPHA)
    assert risks.mean() > ALPHA - 2 / 21 + 0.03


@every_bound
def test_the_high_probability_form_fails_for_at_most_delta_of_calibration_sets(bound):
    guarantee = Guarantee(alpha=ALPHA, form="high_probability", delta=0.1)
    risks = losses_of_new_patients(bound, guarantee, patients=40, draws=100).mean(0)
    assert_at_most(risks > ALPHA, 0.1)
    assert risks.mean() > 0.01


@every_bound
def test_the_stated_share_of_new_patients_each_keep_to_alpha(bound):
    guarantee = Guarantee(alpha=ALPHA, form="patient_share", share=0.9)
    exceeding = (losses_of_new_patients(bound, guarantee, patients=20, draws=200) > ALPHA + 1e-9).mean(0)
    assert_at_most(exceeding, 0.1)
    assert exceeding.mean() > 0.06


@every_bound
def test_each_site_keeps_the_guarantee_where_pooling_would_not(bound):
    rng, losses, grid = np.random.default_rng(2), true_losses(bound), TASKS[bound].grids[bound]
    easy, hard = np.split(np.argsort(losses.sum(1)), [80])
    risks = {"easy": [], "hard": [], "pooled": []}
    for _ in range(40):
        cases = cohort(bound, rng.choice(easy, 20), "easy") + cohort(bound, rng.choice(hard, 10), "hard")
        thresholds = fit(bound, cases, Guarantee(alpha=ALPHA, per_site=True))
        for name, site, patients in (("easy", "easy", easy), ("hard", "hard", hard), ("pooled", None, hard)):
            risks[name].append(losses[patients, np.searchsorted(grid, thresholds.for_site(site)[bound])].mean())
    assert_at_most(risks["easy"], ALPHA)
    assert_at_most(risks["hard"], ALPHA)
    assert np.mean(risks["pooled"]) > 1.3 * ALPHA


@every_bound
def test_the_bounds_as_written_have_the_risk_that_the_simulation_takes_for_true(bound):
    task = TASKS[bound]
    thresholds = fit(bound, cohort(bound, range(30)), Guarantee(alpha=ALPHA)).for_site(None)
    achieved = [
        np.mean([task.achieved(case, task.bounds(case.prediction, thresholds))["loss_" + bound] for case in cases])
        for cases in population(task)[0][:30]
    ]
    index = np.searchsorted(task.grids[bound], thresholds[bound])
    np.testing.assert_allclose(achieved, true_losses(bound)[:30, index], atol=1e-9)
    assert 0 < (sum(achieved) + 1) / 31 <= ALPHA + 1e-9


def test_repeating_a_patients_slices_changes_no_threshold():
    cases = cohort("interval", range(20))
    repeated = cases + [replace(case) for case in cases if case.patient_id == cases[0].patient_id] * 50
    assert fit("interval", repeated, Guarantee()).for_site(None) == fit("interval", cases, Guarantee()).for_site(None)
