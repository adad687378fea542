from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn.linear_model import LinearRegression

from tests.predictions import regressed
from uqmed.metrics.continuous import ContinuousMetrics
from uqmed.metrics.statistics import total
from uqmed.tasks import Regression


def summary(*observations, **options):
    metrics = ContinuousMetrics(**options)
    return metrics.summarise(total(map(metrics.measure, observations)))


def noisy(*shape, overconfidence=1.0):
    mean, std = torch.rand(shape), 0.05 + 0.2 * torch.rand(shape)
    return regressed(mean, mean + overconfidence * std * torch.randn(shape), std)


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((1, 12, 9), None), ((3, 12, 9), 0), ((1, 8, 9, 10), None), ((1, 12, 9, 3), 2)]
)
def test_psnr_and_ssim_match_scikit_image(shape, channel_axis):
    case = noisy(1, *shape)
    label, mean = case.label.squeeze().numpy(), case.prediction.mean.squeeze().numpy()
    found, data_range = summary(case), np.ptp(label)
    assert found["psnr"] == pytest.approx(peak_signal_noise_ratio(label, mean, data_range=data_range), abs=1e-4)
    ssim = structural_similarity(label, mean, data_range=data_range, channel_axis=channel_axis)
    assert found["ssim"] == pytest.approx(ssim, abs=1e-5)


def test_voxel_metrics_are_pooled_over_cases_of_unequal_size():
    cases = [noisy(1, 1, 8, 8), noisy(1, 1, 20, 9, overconfidence=2)]
    error = np.concatenate([(case.label - case.prediction.mean).flatten() for case in cases])
    std = np.concatenate([case.prediction.std.flatten() for case in cases])
    expected = {
        "l1": np.abs(error).mean(),
        "l2": np.square(error).mean(),
        "nll": -stats.norm.logpdf(error, scale=std).mean(),
        "sharpness": std.mean(),
        "z2": np.square(error / std).mean(),
        "correlation": stats.pearsonr(std**2, error**2).statistic,
    }
    found = summary(*cases)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_uce_follows_its_definition_in_fifteen_even_bins():
    std = 0.05 + 0.2 * torch.rand(1, 1, 100, 100)
    error = 0.15 * torch.randn_like(std)
    variance, squared = std.square().flatten().numpy(), error.square().flatten().numpy()
    expected = np.abs(stats.binned_statistic(variance, squared - variance, "sum", 15).statistic).sum() / len(variance)
    found = summary(regressed(0 * error, error, std))
    assert found["uce"] == pytest.approx(expected, rel=0.02)
    assert found["uce_over_mse"] == pytest.approx(expected / squared.mean(), rel=0.02)


@pytest.mark.parametrize("overconfidence", [1, 2])
def test_ece_is_the_gap_between_nominal_and_true_coverage(overconfidence):
    levels = np.arange(1, 20) / 20
    covered = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) / overconfidence) - 1
    found = summary(noisy(1, 1, 120, 120, overconfidence=overconfidence))
    assert found["ece"] == pytest.approx(np.abs(levels - covered).mean(), abs=0.01)


def test_the_curves_of_a_calibrated_model_lie_on_the_diagonal():
    metrics = ContinuousMetrics()
    curves = metrics.curves(metrics.measure(noisy(1, 1, 120, 120)))
    for name in ("reliability", "coverage"):
        np.testing.assert_allclose(curves[name]["y"], curves[name]["x"], atol=0.015)


def test_foreground_figures_leave_the_background_out():
    image = torch.zeros(1, 1, 8, 8)
    image[..., 2:6, 2:6] = 1
    found = summary(regressed(0 * image, image, image=image))
    assert (found["l1"], found["foreground_l1"]) == (0.25, 1)


def test_voxels_without_a_reference_are_left_out():
    label = torch.tensor([[[[1.0, 1.0, 99.0]]]])
    assert summary(regressed(0 * label, label, covered=label < 99))["l1"] == 1


def test_a_blank_perfect_case_gives_no_nan():
    blank = torch.zeros(1, 1, 8, 8)
    found = summary(regressed(blank, blank, image=blank))
    assert np.isfinite(list(found.values())).all()
    assert found["psnr"] == pytest.approx(100)
    assert "correlation" not in found


@pytest.mark.parametrize("shape", [(12, 9), (70, 60, 40)])
def test_the_best_linear_map_is_a_least_squares_fit_in_the_foreground(shape):
    image = 1000 + 500 * torch.rand(1, 2, *shape)
    image[:, :, :3] = 0
    label = image[:, :1] / 700 - image[:, 1:] / 900 + 0.1 * torch.randn(1, 1, *shape)
    label[:, :, :3] = 9
    case = replace(regressed(label + 0.2, label, 0 * label + 1), image=image)
    inputs, wanted = image[0, :, 3:].flatten(1).T.double(), label[0, 0, 3:].flatten().double()
    error = np.square(LinearRegression().fit(inputs, wanted).predict(inputs) - wanted.numpy()).mean()
    assert summary(case, data_range=1)["foreground_linear_psnr"] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert "foreground_linear_psnr" not in summary(replace(case, has_image=False))


def test_a_prediction_leads_only_where_it_beats_the_linear_map():
    image = 1 + torch.rand(1, 1, 30, 30)
    label = 0.8 * image + 0.1 * torch.randn_like(image)
    task = Regression(foreground_level=None)
    leads = [task.lead(replace(regressed(label + error, label, image), image=image)) for error in (0.01, 1)]
    assert leads == pytest.approx([20, -20], abs=1)
