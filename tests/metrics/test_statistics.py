import numpy as np
import pytest
import torch

from tests.predictions import regressed
from uqmed.metrics.continuous import ContinuousMetrics
from uqmed.metrics.statistics import PatientSums, counted


def sums_of(errors_by_patient):
    sums = PatientSums(ContinuousMetrics())
    for patient, errors in enumerate(errors_by_patient):
        for error in errors:
            sums.add(str(patient), {"l1": counted(error)})
    return sums


def test_pooled_figures_weigh_cases_and_patient_means_weigh_patients():
    sums = sums_of([[1.0, 1.0, 1.0], [5.0]])
    assert (sums.metric_set.summarise(sums.pooled())["l1"], sums.patient_means()["l1"]) == (2, 3)


def test_intervals_resample_patients_and_not_their_slices():
    errors = np.random.default_rng(0).normal(size=50)
    low, high = sums_of([[error] * 20 for error in errors]).intervals()["l1"]
    assert low < errors.mean() < high
    assert high - low == pytest.approx(2 * 1.96 * errors.std() / np.sqrt(50), rel=0.2)


def test_one_patient_gives_no_interval():
    assert sums_of([[1.0, 2.0]]).intervals() == {}


def test_a_figure_that_some_patients_lack_still_gets_an_interval():
    metrics = ContinuousMetrics()
    sums = PatientSums(metrics)
    for patient, side in enumerate((4, 8, 8)):
        sums.add(str(patient), metrics.measure(regressed(*torch.rand(2, 1, 1, side, side))))
    assert np.isfinite(sums.intervals()["ssim"]).all()


def test_statistics_do_not_grow_with_the_voxels_seen():
    small, large = (ContinuousMetrics().measure(regressed(*torch.rand(2, 1, 1, side, side))) for side in (8, 40))
    assert {name: sums.shape for name, sums in small.items()} == {name: sums.shape for name, sums in large.items()}
    assert {sums.dtype for sums in large.values()} == {np.dtype(np.float64)}
