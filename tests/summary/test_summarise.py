import copy

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import uqmed
from tests.cohorts import blob_batches
from uqmed.model.assessment import error_row
from uqmed.summary import summarise


@pytest.fixture(scope="module")
def model():
    network, batches = nn.Conv2d(1, 1, 3, padding=1), blob_batches(80)
    nn.init.constant_(network.weight, 1 / 9)
    nn.init.constant_(network.bias, -0.5)
    return uqmed.attach(network, task="segmentation", method="plain", example=batches[0]).calibrate(batches)


def rows_of(count, **columns):
    """A column is one value for all rows, or a list with one for each."""
    usual = {"status": "ok", "message": "", "decision": "accept", "reason": "Good.", "guarantee": "valid"}
    return [
        {"case_id": f"c{n}", "patient_id": f"p{n}", **usual}
        | {name: values[n] if isinstance(values, list) else values for name, values in columns.items()}
        for n in range(count)
    ]


def test_a_shifted_batch_is_voided_in_new_rows_and_earlier_ones_stand(model):
    far = rows_of(20, shift_distance=1e9, expected_quality=0.9, _settled=[True] + [False] * 19)
    far[1] |= {"decision": "review", "reason": "Its own."}
    rows = [*far, error_row("bad", "bad", "Torn.")]
    before, found = copy.deepcopy(rows), summarise(model, rows)
    assert rows == before and [found.rows[0], found.rows[-1]] == [before[0], before[-1]]
    assert {(row["decision"], row["guarantee"]) for row in found.rows[1:-1]} == {("review", "void")}
    assert found.rows[1]["reason"].endswith("Its own.") and "Good." not in found.rows[2]["reason"]
    assert found.batch_shift.patients == 19 and found.metrics["triage_accepted_share"] == 1 / 20
    assert found.warnings[0] == f"19 of 20 cases: {found.rows[2]['message']}"


def test_a_usual_batch_keeps_its_decisions(model):
    rows = rows_of(20, shift_distance=0.0, expected_quality=1.0)
    found = summarise(model, rows)
    assert found.rows == rows and found.metrics["shift_batch_p"] > 0.05 and found.stage == "infer"


def test_each_patient_weighs_the_same_in_all_and_at_each_site(model):
    sums = [{"dice": np.array([dice, 1])} for dice in (1.0, 1.0, 1.0, 0.0)]
    rows = rows_of(4, patient_id=list("aaab"), site=list("NNNS"), loss_outer=[0, 0, 0, 1.0], _sums=sums)
    found = summarise(model, rows)
    assert [found.metrics[name] for name in ("dice", "patient_dice", "loss_outer", "patients")] == [0.75, 0.5, 0.5, 2]
    assert found.intervals["dice"] == found.intervals["loss_outer"] == (0, 1)
    assert [(site["dice"], site["loss_outer"]) for site in found.sites.values()] == [(1, 0), (0, 1)]
    quick = summarise(model, rows, bootstrap=False)
    assert quick.metrics == found.metrics and not quick.intervals


@pytest.mark.parametrize("usual", [None, 0.2])
def test_failure_detection_equals_scikit_learns(model, usual):
    quality, size = np.random.default_rng(0).random((2, 30))
    rows = rows_of(30, quality=list(quality), size=list(size))
    found = summarise(model, rows, usual_quality=usual).metrics
    assert found["failure_size_auroc"] == pytest.approx(roc_auc_score(quality < (usual or quality.mean()), -size))


def test_a_classifiers_results_equal_scikit_learns(model):
    rng = np.random.default_rng(0)
    truth, evidence = rng.integers(3, size=40), rng.dirichlet(np.ones(3), 40)
    parts = np.eye(3)[truth], np.eye(3)[evidence.argmax(1)], evidence, np.ones((40, 3))
    found = summarise(model, rows_of(40, _classes=list(np.stack(parts, axis=1)))).metrics
    assert found["auc"] == pytest.approx(roc_auc_score(truth, evidence, multi_class="ovr"))
    assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(truth, evidence.argmax(1)))
    assert (found["cases_1"], found["set_coverage_1"]) == ((truth == 1).sum(), 1)


def test_a_promise_is_judged_only_on_new_patients_that_it_applies_to(model):
    def outer(**columns):
        found = summarise(model, rows_of(10, loss_outer=0.9, **columns))
        return next((promise for promise in found.promises if promise.bound == "outer"), None), found.warnings

    assert outer(_content="new")[0].broken
    assert outer(_content="new", guarantee="void")[0] is None
    promise, warnings = outer(_content=model.manifest.calibrated_on[0])
    assert promise.observed is None and "calibrated on 10 of these cases" in warnings[0]


@pytest.mark.parametrize("rows", [[], [error_row("bad", "bad", "Torn.")]])
def test_without_a_good_case_there_are_no_metrics(model, rows):
    found = summarise(model, rows)
    assert found.rows == rows and not found.metrics and not found.promises
