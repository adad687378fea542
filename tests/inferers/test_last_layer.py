import pytest
import torch
from torch import nn

from tests.inferers.makers import attached, frozen, small_network
from uqmed.errors import InputError
from uqmed.inferers import LastLayerInferer, VVLInferer

HEADS = {
    "sigmoid": lambda: nn.Conv2d(4, 1, 3, padding=1),
    "two classes": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
    "three classes": lambda: nn.Conv2d(4, 3, 1, bias=False),
}


@pytest.fixture
def image():
    return torch.randn(2, 1, 4, 3)


def upsampling():
    return frozen(*small_network(), nn.Upsample(scale_factor=2, mode="bilinear"))


@pytest.mark.parametrize(("head", "tolerance"), [("sigmoid", 0.02), ("two classes", 0.02), ("three classes", 0.04)])
def test_the_closed_form_matches_monte_carlo(image, head, tolerance):
    network = frozen(nn.Conv2d(1, 4, 1), nn.Tanh(), HEADS[head]())
    network[2].weight *= 5
    closed, sampled = LastLayerInferer(sigma=1.0), VVLInferer(layers="last", sigma=1.0, samples=1500)
    for inferer in (closed, sampled):
        attached(inferer, network, image).variational.gaussians()[0][0].data *= 1.3
    expected = torch.stack([sample(image).detach() for sample in sampled._weight_samples()])
    prediction = closed(image, network)

    probability = expected.softmax(2) if closed.exclusive else expected.sigmoid()
    assert (prediction.probability - probability.mean(0)).abs().max() < tolerance
    assert (prediction.probability - probability).abs().mean() > 2 * tolerance
    variance = (expected[:, :, 1:2] - expected[:, :, :1] if closed.exclusive else expected).var(0)
    torch.testing.assert_close(prediction.logit_variance, variance, rtol=0.15, atol=0)


def test_the_epistemic_part_is_close_to_the_sampled_mutual_information(image):
    network = frozen(nn.Conv2d(1, 4, 1), nn.Tanh(), nn.Conv2d(4, 1, 1))
    network[2].weight *= 5
    inferer = attached(LastLayerInferer(sigma=1.0), network, image)
    prediction = inferer(image, network)
    logits = network(image) + prediction.logit_variance.sqrt() * torch.randn(20_000, 1, 1, 1, 1)
    expected = prediction.uncertainty - torch.distributions.Bernoulli(logits=logits).entropy().mean(0)
    torch.testing.assert_close(prediction.epistemic, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("build", [small_network, upsampling])
def test_the_backbone_runs_once(image, build):
    network, cases = build(), []
    network[0].register_forward_hook(lambda module, inputs, output: cases.append(len(output)))
    inferer = attached(LastLayerInferer(), network, image)
    cases.clear()
    prediction = inferer(image, network)
    assert cases == [2]
    assert torch.equal(prediction.plain_logits, network(image))


def test_a_layer_that_does_not_give_the_logits_is_sampled_as_vvl_does(image):
    network = upsampling()
    found = attached(LastLayerInferer(sigma=0.5), network, image)(image, network)
    expected = attached(VVLInferer(layers="last", sigma=0.5), network, image)(image, network)
    torch.testing.assert_close(found.logits, expected.logits)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 1)

    def forward(self, image):
        return self.layer(image) * image


def test_a_skip_around_a_sampled_layer_is_refused_even_with_one_example(image):
    with pytest.raises(InputError, match=r"'0\.layer' cannot run on a stack of samples"):
        attached(LastLayerInferer(), frozen(Skipping()), image)


def test_several_layers_are_refused(image):
    with pytest.raises(InputError, match="takes one layer"):
        attached(LastLayerInferer(layer="both"), small_network(), image)
