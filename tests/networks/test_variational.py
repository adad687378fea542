from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils.parametrizations import weight_norm

from uqmed.errors import InputError
from uqmed.networks import VariationalNetwork

LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), (5,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (9,)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 1), (2, 1), (1, 0), groups=2, padding_mode="reflect"), (7, 5)),
    "conv3d": (lambda: nn.Conv3d(4, 2, (1, 2, 3), dilation=(1, 2, 1), padding=1, bias=False), (3, 5, 4)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1, groups=2), (5,)),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 2, (3, 2), (2, 3), (1, 0), (1, 2), dilation=2), (3, 4)),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 4, (2, 3, 1), 2, 0, (1, 0, 1), groups=4, bias=False), (2, 3, 2)),
}


@pytest.fixture
def network():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_sample_is_the_same_layer_with_weights_mu_plus_sigma_epsilon(kind):
    build, size = LAYERS[kind]
    layer, inputs = build(), torch.randn(2, 4, *size)
    converted, expected = VariationalNetwork(nn.Sequential(layer), ["0"], size=0.3), deepcopy(layer)
    noise = [torch.randn_like(weight) for weight in layer.parameters()]
    converted.draw(noise)
    for weight, epsilon in zip(expected.parameters(), noise, strict=True):
        weight.data += 0.3 * layer.weight.data.square().mean().sqrt() * epsilon
    torch.testing.assert_close(converted(inputs), expected(inputs))


def test_the_likelihood_reaches_mu_and_sigma(network):
    converted = VariationalNetwork(network, ["2"])
    converted.draw()
    converted(torch.randn(8, 4)).square().sum().backward()
    assert all(mean.grad.any() and gaussian.log_sigma.grad.any() for mean, gaussian in converted.gaussians())


def test_one_sample_serves_until_the_next_draw(network):
    converted, inputs = VariationalNetwork(network, ["0"]), torch.randn(3, 4)
    converted.draw()
    first = converted(inputs)
    assert torch.equal(converted(inputs), first)
    converted.draw()
    assert not torch.equal(converted(inputs), first)


def test_kl_matches_torch_distributions(network):
    converted, expected = VariationalNetwork(network, ["0", "2"], size=0.2), []
    for layer in (network[0], network[2]):
        unit = layer.weight.square().mean().sqrt()
        expected += [kl_divergence(Normal(mean, 0.2 * unit), Normal(0, unit)).flatten() for mean in layer.parameters()]
    torch.testing.assert_close(converted.kl(), torch.cat(expected).mean())


@pytest.mark.parametrize(("layers", "share"), [(["0"], 25 / 37), (["2", "2"], 12 / 37), (["0", "2"], 1)])
def test_beta_is_the_share_of_variational_weights(network, layers, share):
    assert VariationalNetwork(network, layers).variational_share == pytest.approx(share)


def test_resizing_keeps_the_proportions_of_sigma(network):
    converted = VariationalNetwork(network, ["0"])
    log_sigma = converted.gaussians()[0][1].log_sigma.data.normal_()
    before = log_sigma.clone()
    converted.resize(0.5)
    assert converted.size == pytest.approx(0.5)
    torch.testing.assert_close(log_sigma - log_sigma.mean(), before - before.mean())


def test_conversion_leaves_the_original_as_it_is(network):
    VariationalNetwork(network, ["0"])
    assert type(network[0]) is nn.Linear
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(
    ("layers", "message"), [(["head"], "no layer 'head'"), (["1"], "no layer '1'"), ([], "No layer")]
)
def test_a_wrong_layer_name_is_refused_with_the_right_ones(network, layers, message):
    with pytest.raises(InputError, match=f"{message}.*Choose from: 0, 2"):
        VariationalNetwork(network, layers)


def test_a_weight_normalised_layer_is_refused_and_still_works(network):
    weight_norm(network[0])
    with pytest.raises(InputError, match="'0' computes its weights"):
        VariationalNetwork(network, ["0"])
    assert network(torch.zeros(1, 4)).shape == (1, 2)
