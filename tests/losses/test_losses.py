import pytest
import torch
from torch.nn import functional as F

from uqmed.errors import InputError
from uqmed.losses import BayesCapLoss, ELBOLoss
from uqmed.losses.bayescap import CapOutput
from uqmed.losses.elbo import VariationalOutput


def gaussian_cap(frozen, mean):
    return CapOutput(frozen, mean, torch.zeros_like(mean), torch.full_like(mean, 2), torch.tensor(4.0))


def test_bayescap_adds_the_weighted_identity_term_to_the_nll():
    frozen, mean, target = torch.randn(3, 2, 1, 4, 4)
    expected = 10 * F.mse_loss(mean / 4, frozen / 4) - torch.distributions.Normal(mean, 1).log_prob(target).mean()
    torch.testing.assert_close(BayesCapLoss(10)(gaussian_cap(frozen, mean), target), expected)


def test_bayescap_computes_in_float32_under_autocast():
    frozen, mean, target = torch.randn(3, 2, 1, 4, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        loss = BayesCapLoss()(gaussian_cap(frozen, mean), target)
    assert torch.equal(loss, BayesCapLoss()(gaussian_cap(frozen.float(), mean.float()), target.float()))


@pytest.mark.parametrize(
    ("ends", "progress", "weight"), [((10, 0.1), 0, 10), ((10, 0.1), 0.5, 1), ((10, 0.1), 1, 0.1), ((7,), 0.3, 7)]
)
def test_the_identity_weight_anneals_exponentially(ends, progress, weight):
    loss = BayesCapLoss(*ends)
    loss.anneal(progress)
    assert loss.identity_weight == pytest.approx(weight)


@pytest.mark.parametrize("ends", [(10, 0), (-1,)])
def test_an_impossible_schedule_is_refused(ends):
    with pytest.raises(InputError, match="positive"):
        BayesCapLoss(*ends)


def test_bayescap_refuses_labels_that_would_broadcast():
    with pytest.raises(InputError, match="do not match"):
        BayesCapLoss()(gaussian_cap(*torch.zeros(2, 2, 1, 4, 4)), torch.zeros(2, 4, 4))


@pytest.mark.parametrize(("beta", "weight"), [(None, 0.25), (2.0, 2.0), (0.0, 0.0)])
def test_the_elbo_weighs_kl_by_the_variational_share_unless_told_otherwise(beta, weight):
    logits, label = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    loss = ELBOLoss(F.cross_entropy, beta)(VariationalOutput(logits, torch.tensor(3.0), 0.25), label)
    torch.testing.assert_close(loss, F.cross_entropy(logits, label) + 3 * weight)
