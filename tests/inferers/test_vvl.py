from copy import deepcopy

import pytest
import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

from tests.inferers.makers import attached, frozen, small_network, train
from uqmed.errors import InputError
from uqmed.inferers import VVLInferer
from uqmed.inferers.base import Fitness
from uqmed.tasks import Segmentation


@pytest.fixture
def network():
    return small_network()


@pytest.fixture
def image():
    return torch.randn(3, 1, 6, 5)


def fitted(network, image, **options):
    inferer = attached(VVLInferer(**options), network, image)
    return train(inferer, network, [(image, image > 0)] * 3, Segmentation().likelihood)


def layers_that_differ(first, second):
    return {name.split(".")[0] for name in first if not torch.equal(first[name], second[name])}


@pytest.mark.parametrize("scheme", ["frozen", "trainable", "joint"])
@pytest.mark.parametrize(("layers", "variational"), [("first", {"0"}), ("last", {"5"}), ("both", {"0", "5"})])
def test_each_of_the_nine_variants_trains_what_it_should_and_no_more(network, image, layers, variational, scheme):
    original = deepcopy(network.state_dict())
    inferer = attached(VVLInferer(layers=layers, scheme=scheme), network, image)
    before = deepcopy(inferer.variational.network.state_dict())
    train(inferer, network, [(image, image > 0)] * 2, Segmentation().likelihood)
    after = inferer.variational.network.state_dict()

    sigmas = {name: value for name, value in before.items() if name.endswith("log_sigma")}
    means = {name: value for name, value in before.items() if name.endswith("weight.original")}
    assert layers_that_differ(sigmas, after) == layers_that_differ(means, after) == variational
    assert layers_that_differ(before, after) == (variational if scheme == "frozen" else {"0", "1", "3", "5"})
    assert torch.equal(before["1.running_mean"], after["1.running_mean"]) == (scheme == "frozen")
    assert torch.equal(before["3.weight"], original["3.weight"]) == (scheme != "joint")
    assert not layers_that_differ(original, network.state_dict())


@pytest.mark.parametrize("scheme", ["frozen", "joint"])
def test_a_fit_is_reproducible_from_a_seed(network, image, scheme):
    def logits(seed):
        torch.manual_seed(seed)
        return fitted(network, image, scheme=scheme)(image, network).logits

    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))


def test_the_samples_follow_their_own_seed_and_not_the_global_one(network, image):
    first, again, other = (attached(VVLInferer(seed=seed), network, image)(image, network).logits for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_predicting_in_the_midst_of_training_leaves_batch_norm_alone(network, image):
    inferer = fitted(network, image, scheme="trainable")
    expected = inferer(image, network).logits
    assert torch.equal(inferer.train()(image, network).logits, expected)
    assert inferer.training


def test_one_weight_sample_serves_all_sliding_windows():
    network, image = frozen(nn.Conv2d(1, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1)), torch.randn(2, 1, 9, 9)
    whole, windowed = (
        attached(VVLInferer(sigma=1.0, window=window), network, image)(image, network)
        for window in (None, SlidingWindowInferer((4, 4)))
    )
    torch.testing.assert_close(windowed.logits, whole.logits)
    torch.testing.assert_close(windowed.mutual_information, whole.mutual_information)


@pytest.mark.parametrize(
    ("options", "follows_network"), [({}, True), ({"use_mean": True}, False), ({"scheme": "trainable"}, False)]
)
def test_masks_are_the_frozen_networks_unless_the_mean_is_asked_for(network, image, options, follows_network):
    inferer = attached(VVLInferer(**options), network, image)
    inferer.variational.gaussians()[-1][0].data[:] = torch.tensor([100.0, -100.0])
    network[5].bias[:] = torch.tensor([-100.0, 100.0])
    assert inferer(image, network).output.unique().tolist() == [int(follows_network)]


def test_a_classifier_gets_probabilities_and_agreement(image):
    network = frozen(nn.Flatten(), nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 3))
    prediction = attached(VVLInferer(), network, image)(image, network)
    assert (prediction.probability.shape, prediction.agreement.shape) == ((3, 3), (3,))


@pytest.mark.parametrize(
    ("fitness", "chosen"),
    [
        (lambda size: Fitness(0.9 - 0.005 * size / 0.3, 1.0), 0.25),
        (lambda size: Fitness(0.9, 1.0 + max(size - 0.04, 0)), 0.03),
        (lambda size: Fitness(0.9, 1.0 - size), 1.0),
        (lambda size: Fitness(0.9, 1.0 + size), 0.001),
    ],
    ids=["quality limits", "nll limits", "nothing limits", "nothing passes"],
)
def test_sigma_is_the_largest_that_costs_little_quality_and_no_nll(network, image, fitness, chosen):
    inferer = attached(VVLInferer(), network, image)
    inferer.after_fit(network, lambda run: fitness(0 if isinstance(run, nn.Module) else inferer.variational.size))
    assert inferer.variational.size == pytest.approx(chosen, rel=1e-4)


def test_the_chosen_sigma_keeps_a_real_networks_dice():
    network, image, task = frozen(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)), torch.randn(4, 1, 16, 16), Segmentation()
    batches = [(image, network(image) > network(image).median())]
    network[1].bias -= network(image).median()
    inferer = attached(VVLInferer(), network, image)
    inferer.after_fit(network, lambda run: task.fitness(run, batches))
    assert task.fitness(lambda images: inferer(images, network).logits, batches).quality >= 0.995


def test_a_given_size_holds_after_training(network, image):
    inferer = fitted(network, image, sigma=0.2)
    inferer.after_fit(network, lambda run: Fitness(1, 1))
    assert inferer.variational.size == pytest.approx(0.2)


def test_means_that_do_worse_than_the_network_are_put_back(network, image):
    inferer = fitted(network, image, sigma=0.2)
    inferer.after_fit(network, lambda run: Fitness(float(run is network), 1))
    torch.testing.assert_close(inferer.variational(image), network(image), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "head"}, "no layer 'head'.*0, 3, 5"),
        ({"layers": ["0", "2"]}, "no layer '2'"),
        ({"scheme": "thawed"}, "'thawed'.*frozen, trainable, joint"),
        ({"samples": 1}, "samples.*got 1"),
        ({"sigma": 0}, "sigma.*got 0"),
    ],
)
def test_a_bad_setting_is_refused_by_name(network, image, options, message):
    with pytest.raises(InputError, match=message):
        attached(VVLInferer(**options), network, image)


def test_a_layer_that_never_runs_is_refused(network, image):
    network[2].spare = nn.Conv2d(1, 1, 1)
    with pytest.raises(InputError, match=r"'2\.spare' never runs"):
        attached(VVLInferer(layers="2.spare"), network, image)


def test_a_network_without_a_convertible_layer_is_refused_by_name(image):
    with pytest.raises(InputError, match="has no linear layer or convolution"):
        attached(VVLInferer(), nn.Tanh(), image)
