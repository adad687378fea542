import pytest
import torch
from torch import nn
from torch.func import functional_call

import uqmed
from uqmed.inferers import LaplaceInferer


@pytest.mark.parametrize(
    ("last", "activation"),
    [
        (lambda: nn.Conv2d(3, 3, 3, padding=1), "softmax"),
        (lambda: nn.ConvTranspose2d(3, 2, 2, stride=2, bias=False), "sigmoid"),
    ],
)
def test_sigma_follows_the_diagonal_of_the_likelihoods_hessian(last, activation):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Tanh(), last()).double().eval().requires_grad_(False)
    images = torch.randn(4, 1, 5, 5).double()
    inferer = LaplaceInferer(activation=activation)
    inferer.attach(network, images)
    inferer.before_fit(network, [(part, None) for part in images.split(2)])

    for (name, weight), (_, gaussian) in zip(
        network[2].named_parameters(), inferer.variational.gaussians(), strict=True
    ):

        def nll(values, name=name):  # without the label's term, which is linear
            logits = functional_call(network, {f"2.{name}": values}, images)
            return (logits.logsumexp(1) if activation == "softmax" else nn.functional.softplus(logits)).sum()

        hessian = torch.autograd.functional.hessian(nll, weight).reshape(weight.numel(), -1)
        expected = (hessian.diagonal() + gaussian.unit**-2).rsqrt()
        assert torch.allclose(gaussian.log_sigma.exp().flatten(), expected)


def test_a_layer_that_does_not_give_the_logits_is_refused():
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Upsample(scale_factor=2))
    with pytest.raises(uqmed.InputError, match="gives the logits"):
        uqmed.attach(network, task="segmentation", method="laplace", example=torch.rand(2, 1, 4, 4))
