import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.records import CaseRecord, Signals, signals_of
from uqmed.calibration.state import Calibration, Estimates, Thresholds
from uqmed.errors import InputError

GRID = np.linspace(0, 1, 50)
RULE = TriageRule(failure_threshold=0.2, escape_rate=0.2)


def records(patients, slices=2, site=None, seed=0):
    rng, found = np.random.default_rng(seed), []
    for index in range(patients * slices):
        doubt = rng.random(1)
        signals = Signals({"doubt": doubt}, *rng.normal(size=(2, 1, 3)))
        losses = {"outer": 1.0 * (doubt > GRID)}
        found.append(CaseRecord(f"secret-{site}-{index // slices}", signals, 2, site, 1 - doubt[0], losses))
    return found


def fit(cases, estimates=None, bounds=("outer",), **guarantee):
    return Thresholds.fit(cases, dict.fromkeys(bounds, GRID), estimates, Guarantee(**guarantee), RULE)


def warned(thresholds):
    return " ".join(thresholds.warnings)


@pytest.fixture(scope="module")
def calibration():
    estimates = Estimates.fit(records(10, seed=1), [], (0, 1))
    thresholds = fit(records(25, site="A"), estimates, per_site=True)
    return Calibration(weights="abc", scales={"scale": 1 / 3}, estimates=estimates, thresholds=thresholds)


@pytest.fixture
def path(calibration, tmp_path):
    path = tmp_path / "calibration.json"
    path.write_text(calibration.model_dump_json())
    return path


@pytest.mark.parametrize(("settings", "needed"), [({}, 9), ({"alpha": 0.05}, 19), ({"form": "high_probability"}, 22)])
def test_too_few_patients_give_the_number_needed_and_no_bound(settings, needed):
    thresholds = fit(records(8, slices=10), **settings)
    assert thresholds.for_site(None) == {}
    assert f"at least {needed} calibration patients" in warned(thresholds)
    assert "there are 8" in warned(thresholds)


def test_a_rare_class_is_left_out_and_the_others_are_kept():
    cases = records(12)
    cases[:6] = [replace(case, losses=case.losses | {"rare": 0 * GRID}) for case in cases[:6]]
    thresholds = fit(cases, bounds=("outer", "rare", "absent"))
    assert set(thresholds.bounds) == {"outer"}
    assert "'rare' is left out" in thresholds.warnings[0] and "there are 3" in thresholds.warnings[0]
    assert "'absent' is left out" in thresholds.warnings[1]


def test_a_loss_that_no_threshold_tames_gives_no_bound():
    thresholds = fit([replace(case, losses={"outer": 0 * GRID + 0.5}) for case in records(12)])
    assert thresholds.bounds == {}
    assert "no threshold keeps" in warned(thresholds)


def test_a_small_or_unknown_site_does_not_borrow_the_pooled_thresholds():
    thresholds = fit(records(12, site="A") + records(3, site="B"), per_site=True)
    assert [bool(thresholds.for_site(site)) for site in ("A", "B", "C", None)] == [True, False, False, True]
    assert "at site B is left out" in warned(thresholds)


def test_calibration_per_site_without_sites_is_refused():
    with pytest.raises(InputError, match="No calibration case names a site"):
        fit(records(12), per_site=True)


@pytest.mark.parametrize(("patients", "objects"), [(18, True), (19, False)])
def test_a_check_for_shift_that_cannot_fire_is_an_objection(calibration, patients, objects):
    objection = fit(records(patients), calibration.estimates).triage.objection(1.0, "Dice")
    assert objection == "The check for shift needs 19 calibration patients, and had 18." * objects


def test_the_file_round_trips_exactly(calibration, path):
    def results(state):
        signals = signals_of(records(5, seed=2))
        shift = state.thresholds.shift
        score = shift.score(shift.with_appearance(state.estimates.distances(signals), signals.appearance))
        return torch.cat([score, shift.p_value(score), state.estimates.quality.expect(signals.scores)]).numpy()

    read = Calibration.read(path)
    assert read.model_dump_json() == path.read_text()
    np.testing.assert_equal(results(read), results(calibration))
    assert read.thresholds.for_site("A") == calibration.thresholds.for_site("A") != {}
    assert read.thresholds.triage == calibration.thresholds.triage


def test_the_file_holds_no_patient_id(path):
    assert "secret" not in path.read_text()


def test_a_newer_format_version_is_refused_by_name(path):
    path.write_text(json.dumps({"format_version": 7, "unheard_of": 1}))
    with pytest.raises(InputError, match=r"calibration\.json has format version 7.*Upgrade"):
        Calibration.read(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: "{}",
        lambda text: text.replace('"alpha":0.1', '"alpha":2'),
        lambda text: text.replace('"centre":[', '"centre":[NaN,'),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, damage):
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=r"calibration\.json is damaged"):
        Calibration.read(path)


@pytest.mark.parametrize("lead", [-0.5, 0.5])
def test_a_model_that_a_linear_map_beats_accepts_nothing(calibration, lead):
    triage = fit([replace(case, lead=lead) for case in records(25)], calibration.estimates).triage
    assert (triage.accept_from is None) == ("linear map" in triage.refusal) == (lead < 0)
