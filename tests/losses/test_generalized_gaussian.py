import numpy as np
import pytest
import torch
from scipy import stats

from uqmed.losses.generalized_gaussian import central_mass, log_scale, negative_log_likelihood

RESIDUALS = torch.linspace(-3, 3, 12, dtype=torch.float64)
STD = 0.7

pytestmark = pytest.mark.parametrize("beta", [0.5, 1.0, 2.0, 4.0])


def parameters(beta):
    return torch.tensor(STD).double().log(), torch.tensor(beta).double()


def oracle(beta):
    return stats.gennorm(beta, scale=STD / stats.gennorm.std(beta))


def test_the_scale_gives_the_stated_deviation(beta):
    assert stats.gennorm.std(beta, scale=float(log_scale(*parameters(beta)).exp())) == pytest.approx(STD)


def test_nll_matches_scipy(beta):
    nll = negative_log_likelihood(RESIDUALS, *parameters(beta))
    np.testing.assert_allclose(nll, -oracle(beta).logpdf(RESIDUALS), rtol=1e-6)


def test_central_mass_matches_scipy(beta):
    mass = central_mass(RESIDUALS, *parameters(beta))
    np.testing.assert_allclose(mass, 2 * oracle(beta).cdf(RESIDUALS.abs()) - 1, rtol=1e-6)


def test_gradients_are_finite_at_zero_residual(beta):
    inputs = [torch.tensor(value, requires_grad=True) for value in (0.0, -5.0, beta)]
    assert torch.stack(torch.autograd.grad(negative_log_likelihood(*inputs), inputs)).isfinite().all()
