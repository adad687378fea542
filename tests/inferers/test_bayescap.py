import pytest
import torch
from torch import nn

from tests.inferers.makers import attached, frozen, small_network, train
from uqmed.errors import InputError
from uqmed.inferers import BayesCapInferer, Windows


@pytest.mark.parametrize(("cap", "size"), [("small", (9, 7)), ("small", (5, 7, 3)), ("paper", (5, 3))])
def test_the_prediction_is_the_frozen_output_bit_for_bit(cap, size):
    network, image = small_network(2, len(size), in_channels=3), torch.randn(2, 3, *size)
    expected = network(image)
    inferer = train(
        attached(BayesCapInferer(cap=cap), network, image), network, [(image, torch.randn_like(expected))] * 2
    )
    prediction = inferer(image, network)
    assert torch.equal(prediction.output, expected)
    assert prediction.std.shape == prediction.beta.shape == expected.shape
    assert (prediction.std > 0).all()


def test_training_learns_a_known_heteroscedastic_noise():
    network, images = small_network(1), torch.rand(151, 8, 1, 8, 8)
    std = 0.05 + 0.45 * images
    batches = [
        (image, network(image) + torch.randn_like(image) * each) for image, each in zip(images, std, strict=True)
    ]
    prediction = train(attached(BayesCapInferer(), network, images[0]), network, batches[1:])(images[0], network)
    assert (prediction.std / std[0]).log().abs().mean() < 0.15
    assert float(prediction.beta.mean()) == pytest.approx(2, abs=0.35)


def test_the_units_of_the_data_do_not_matter_even_after_a_blank_batch():
    network, image = frozen(nn.Conv2d(1, 1, 3, padding=1, bias=False)), torch.rand(4, 1, 8, 8)
    label, found = network(image) + image * torch.randn_like(image), []
    for unit in (1, 2**-10):
        torch.manual_seed(1)
        batches = [(0 * image, 0 * label)] + [(unit * image, unit * label)] * 5
        found.append(
            train(attached(BayesCapInferer(), network, image), network, batches)(unit * image, network).std / unit
        )
    torch.testing.assert_close(*found, rtol=1e-2, atol=0)


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_and_gradients_are_finite_under_bfloat16_and_at_zero_residual(autocast, noise):
    network, image = small_network(1), torch.rand(2, 1, 8, 8)
    inferer, label = attached(BayesCapInferer(), network, image), network(image) + noise * torch.randn_like(image)
    inferer.before_fit(network, [(image, label)])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = inferer.default_loss(None)(inferer.training_output(image, network), label)
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in inferer.parameters())


def test_a_network_that_enlarges_gets_maps_on_its_output_grid():
    network, image = frozen(nn.Conv2d(1, 4, 1), nn.ConvTranspose2d(4, 1, 2, 2)), torch.rand(1, 1, 5, 3)
    assert attached(BayesCapInferer(), network, image)(image, network).std.shape == (1, 1, 10, 6)


def test_a_network_without_weights_gets_a_cap_and_features():
    network, image = frozen(nn.Identity()), torch.rand(3, 1, 5, 3)
    assert attached(BayesCapInferer(), network, image)(image, network).features.shape == (3, 8)


@pytest.mark.parametrize("depth", [1, 6])
def test_a_volume_gets_the_maps_of_its_slices(depth):
    network, volume = small_network(1), torch.rand(1, 1, 7, 5, depth)
    slices = volume[0].movedim(-1, 0)
    inferer = train(attached(BayesCapInferer(), network, slices), network, [(slices, slices)] * 2)
    expected = inferer(slices, network).std
    inferer.window = Windows(2)
    torch.testing.assert_close(inferer(volume, network).std[0].movedim(-1, 0), expected)


def test_a_volume_that_fits_one_window_gets_the_frozen_output_bit_for_bit():
    network, volume = small_network(1, 3), torch.rand(1, 1, 7, 5, 6)
    inferer = attached(BayesCapInferer(window=Windows(3, 8)), network, volume)
    assert torch.equal(inferer(volume, network).output, network(volume))


def test_the_papers_preset_anneals_lambda_from_ten():
    loss = BayesCapInferer(cap="paper").default_loss(None)
    assert loss.start == 10 > loss.end


def test_a_classifier_is_refused():
    with pytest.raises(InputError, match="images to images"):
        attached(BayesCapInferer(), frozen(nn.Flatten(), nn.Linear(4, 2)), torch.rand(1, 1, 2, 2))
