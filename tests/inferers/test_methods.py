"""What holds for every method."""

import pytest
import torch
from monai.data import MetaTensor, decollate_batch
from monai.inferers import SlidingWindowInferer

from tests.inferers.makers import attached, small_network, train
from tests.predictions import categorical, regrid
from uqmed.errors import InputError
from uqmed.inferers import METHODS
from uqmed.inferers.samples import SampleAverage, agreements
from uqmed.tasks import Segmentation

VARIANTS = {
    "bayescap": ("bayescap", {}),
    "vvl": ("vvl", {"sigma": 0.5}),
    "joint vvl": ("vvl", {"scheme": "joint"}),
    "last_layer": ("last_layer", {"sigma": 0.5}),
    "sampled layer": ("last_layer", {"layer": "0"}),
}


@pytest.fixture
def network():
    return small_network(1)


@pytest.fixture
def image():
    return torch.randn(3, 1, 6, 5)


@pytest.fixture(params=VARIANTS)
def inferer(request, network, image):
    name, options = VARIANTS[request.param]
    inferer = attached(METHODS[name](**options), network, image)
    return train(inferer, network, [(image, (image > 0).float())] * 2, Segmentation().likelihood)


@pytest.mark.parametrize("window", [None, SlidingWindowInferer((4, 4), sw_batch_size=3)])
def test_a_case_depends_on_neither_its_batch_nor_its_order(inferer, network, image, window):
    inferer.window = window
    together = inferer(image, network)
    for index in (2, 0, 1):
        alone = inferer(image[index : index + 1], network)
        torch.testing.assert_close(dict(alone), dict(together.case(index)), atol=1e-4, rtol=1e-4)


def test_the_options_and_added_state_rebuild_the_same_inferer(inferer, network, image):
    rebuilt = attached(METHODS[inferer.name](**inferer.options), network, image)
    rebuilt.load_added_state(inferer.added_state())
    assert torch.equal(rebuilt(image, network).uncertainty, inferer(image, network).uncertainty)


def test_weights_of_other_settings_are_refused(inferer):
    with pytest.raises(InputError, match="do not fit the method"):
        inferer.load_added_state(dict(list(inferer.added_state().items())[1:]))


def test_a_larger_scale_raises_the_uncertainty_and_keeps_the_output(inferer, network, image):
    before = inferer(image, network)
    inferer.scale = 3.0
    after = inferer(image, network)
    assert torch.equal(after.output, before.output)
    assert after.uncertainty.mean() > before.uncertainty.mean()


def test_monai_can_pass_its_tensors_and_decollate_the_prediction(inferer, network, image):
    prediction = inferer(MetaTensor(image), network)
    assert torch.equal(decollate_batch(prediction)[1]["features"], inferer(image, network).features[1])


def test_features_are_channel_means_and_deviations(inferer, network, image):
    std, mean = torch.std_mean(network[0](image), dim=(2, 3), correction=0)
    torch.testing.assert_close(inferer(image, network).features[:, :8], torch.cat([mean, std], dim=1))


@pytest.mark.parametrize("exclusive", [True, False])
def test_samples_give_the_mean_probability_and_the_mutual_information(exclusive):
    samples, average = 2 * torch.randn(4, 2, 3, 5), SampleAverage(exclusive)
    for sample in samples:
        average.add(sample)
    family = torch.distributions.Categorical if exclusive else torch.distributions.Bernoulli
    each = family(logits=samples.movedim(2, -1))
    information = family(probs=each.probs.mean(0)).entropy() - each.entropy().mean(0)
    torch.testing.assert_close(family(logits=average.logits.movedim(1, -1)).probs, each.probs.mean(0))
    torch.testing.assert_close(average.mutual_information.movedim(1, -1).squeeze(-1), information)


def test_agreement_is_the_mean_dice_of_all_pairs():
    average = SampleAverage(exclusive=False)
    for sample in ([1.0, 1.0], [1.0, -1.0], [-1.0, 1.0]):
        average.add(torch.tensor([[sample]]))
    assert float(agreements(average.overlaps)["agreement"]) == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)


@pytest.mark.parametrize("channels", [1, 3])
def test_voxels_that_the_network_never_saw_are_certain_background(channels):
    logits = torch.randn(1, channels, 1, 1, 4)
    prediction = categorical(logits)
    padded = prediction.resampled(regrid((1, 1, 4), (1, 1, 6)))
    assert torch.equal(padded.output[..., :4], prediction.output)
    assert not padded.output[..., 4:].any()
    assert not padded.uncertainty[..., 4:].any()
