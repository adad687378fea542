import numpy as np
import pytest
import torch

from tests.predictions import regressed
from uqmed.calibration.scales import best_power, moments_by_power
from uqmed.errors import InputError
from uqmed.tasks import Regression
from uqmed.tasks.base import count_above

TASK = Regression()


@pytest.fixture
def case():
    """Errors of twice the stated deviation in a head, and none around it."""
    image = torch.zeros(1, 1, 60, 60)
    image[..., 10:50, 10:50] = 1
    mean, std = torch.rand(1, 2, 60, 60), 0.1 + torch.rand(1, 2, 60, 60)
    return regressed(mean, mean + 2 * image * std * torch.randn_like(std), std, image=image)


def test_counting_above_a_grid_leaves_ties_out():
    assert count_above(torch.tensor([-5.0, 1, 1, 2, 9]), np.array([0.0, 1, 2, 3])).tolist() == [4, 2, 1, 1]


def test_the_scale_is_fitted_on_the_foreground(case):
    assert TASK.scales(TASK.scale_statistics(case))["scale"] == pytest.approx(2, rel=0.05)


def test_the_loss_at_a_threshold_is_that_of_the_interval_as_written(case):
    losses = TASK.losses(case)["interval"]
    assert (np.diff(losses) <= 0).all()
    for index in range(0, len(losses), 100):
        bounds = TASK.bounds(case.prediction, {"interval": TASK.grids["interval"][index]})
        assert TASK.achieved(case, bounds)["loss_interval"] == pytest.approx(losses[index], abs=1e-9)
        assert ((bounds.lower <= case.prediction.output) & (case.prediction.output <= bounds.upper)).all()


def test_a_gaussian_interval_has_its_known_coverage_and_width(case):
    found = TASK.achieved(case, Regression(interval_power=1).bounds(case.prediction, {"interval": 2 * 1.645}))
    assert found["foreground_coverage"] == pytest.approx(0.9, abs=0.02)
    assert found["width"] == pytest.approx(4 * 1.645 * float(case.prediction.std.mean()))


def test_without_a_threshold_there_is_no_interval(case):
    bounds = TASK.bounds(case.prediction, {})
    assert (bounds.lower, bounds.upper, TASK.achieved(case, bounds)) == (None, None, {})


def test_raw_quality_is_each_cases_own_psnr():
    output, label = torch.rand(2, 3, 1, 8, 8)
    label[1], label[2], output[2] = 5 * label[1], 0, 0
    expected = [TASK.quality(regressed(output[[index]], label[[index]])) for index in range(3)]
    assert TASK.raw_quality(output, label).tolist() == pytest.approx(expected, abs=1e-4)


def test_scores_of_a_blank_prediction_are_finite():
    blank = regressed(*torch.zeros(2, 2, 1, 4, 4))
    scores = TASK.scores(blank.prediction, blank.image)
    assert torch.stack(list(scores.values())).isfinite().all()
    assert set(TASK.detectors) <= set(scores)


def test_labels_that_would_broadcast_are_refused():
    with pytest.raises(InputError, match="do not match"):
        TASK.likelihood(torch.zeros(2, 1, 4, 4), torch.zeros(2, 4, 4))


def test_a_case_without_a_label_is_refused():
    with pytest.raises(InputError, match="no labels"):
        TASK.losses(regressed(torch.zeros(1, 1, 4, 4), None))


@pytest.mark.parametrize(("scale", "power"), [(2.0, 1.0), (0.5, 1.1), (30.0, 0.9)])
def test_the_scale_and_the_power_of_a_misjudged_deviation_are_found(scale, power):
    generator = torch.Generator().manual_seed(0)
    std = torch.exp(2 * torch.rand(200_000, generator=generator) - 1)
    error = scale * std**power * torch.randn(len(std), generator=generator)
    assert best_power(moments_by_power(error, std)) == pytest.approx((scale, power), rel=0.02)


def test_the_interval_keeps_the_deviations_unit_and_narrows_its_spread(case):
    reach, std = TASK.reach(case.prediction), case.prediction.std[:, 0]
    assert torch.allclose(TASK.reach(case.prediction.scaled(1000)), 1000 * reach)
    assert float(reach[:, 0].max() / reach[:, 0].min()) == pytest.approx(float(std.max() / std.min()) ** 0.8, rel=1e-5)
