import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

import uqmed
from tests.cohorts import blob_batches
from tests.inferers.makers import attached, frozen, small_network
from uqmed.inferers import METHODS
from uqmed.inferers.baselines import perturbations

PERTURBED = ["tta_noise", "tta_affine", "tta_corruption", "tta_all", "dropout", "dropout_tta"]
SCRATCH = ["scratch_gaussian", "scratch_generalized"]
CATEGORICAL = ["plain", "ensemble", "mean_field", "sparse_vi"]


def linear(*weights):
    layer = nn.Conv2d(len(weights), 1, 1, bias=False)
    layer.weight.data = torch.tensor(weights).view(1, -1, 1, 1)
    return frozen(layer)


@pytest.mark.parametrize("method", PERTURBED + SCRATCH + CATEGORICAL)
def test_a_baseline_gets_bounds_and_survives_saving(method, tmp_path):
    task = "segmentation" if method in CATEGORICAL else "regression"
    network, batches = small_network(2 if method in CATEGORICAL else 1), blob_batches(32, (8, 8), size=8)
    batches = [batch | {"label": batch["label"].float()} for batch in batches]
    options = {"sigma": 0.1} if method in ("mean_field", "sparse_vi") else {"samples": 3} if method in PERTURBED else {}
    model = uqmed.attach(network, task=task, method=method, example=batches[0], **options)
    model.fit(batches[:1], max_epochs=1).calibrate(batches[1:], alpha=0.3)
    model.save(tmp_path)
    images = batches[0]["image"]
    result, again = model.predict(images), uqmed.load(tmp_path, network).predict(images)
    assert (result.lower <= result.prediction).all() and (result.prediction <= result.upper).all()
    assert torch.equal(result.uncertainty, again.uncertainty)
    torch.testing.assert_close(model.predict(images[3:4]).uncertainty, result.uncertainty[3:4], atol=1e-4, rtol=1e-3)
    if method in PERTURBED:
        assert torch.equal(result.prediction, network(images))


def test_noise_through_a_linear_network_has_the_closed_form():
    network, image = linear(3.0), torch.rand(1, 1, 16, 16)
    std = attached(METHODS["tta_noise"](samples=200), network, image)(image, network).std
    assert float(std.mean()) == pytest.approx(3 * 0.02 * float(image.max() - image.min()), rel=0.02)


def test_dropout_before_a_linear_layer_has_the_closed_form():
    network, image = linear(1.0, -2.0), torch.rand(1, 2, 16, 16) + 1
    std = attached(METHODS["dropout"](samples=400), network, image)(image, network).std
    expected = (0.2 / 0.8 * (image[:, :1] ** 2 + 4 * image[:, 1:] ** 2)).sqrt()
    assert float((std / expected).mean()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [(40, 64), (40, 64, 3)])
@pytest.mark.parametrize("zoom", [1, 4])
def test_an_affine_map_moves_the_image_and_its_output_comes_back(shape, zoom):
    grid = np.indices(shape)
    image = torch.from_numpy(np.sin(grid[0] / 7) + np.cos(grid[1] / 9) + (grid[2] if len(shape) == 3 else 0)).float()
    image, factors = image[None, None], (zoom, zoom, 1)[: len(shape)]

    def network(inputs):
        return F.interpolate(inputs, scale_factor=factors, mode="bilinear" if len(shape) == 2 else "trilinear")

    moved, back = perturbations.affine(image, torch.Generator().manual_seed(1))
    inner = (0, 0, slice(12 * zoom, -12 * zoom), slice(12 * zoom, -12 * zoom))
    assert (network(moved) - network(image))[inner].abs().max() > 0.2
    assert (back(network(moved)) - network(image))[inner].abs().max() < 0.02


def test_an_ensemble_averages_distinct_members():
    network, image = small_network(3), torch.randn(2, 1, 4, 4)
    inferer = attached(METHODS["ensemble"](), network, image)
    each = torch.stack([member(image).softmax(1) for member in (network, *inferer.others)])
    torch.testing.assert_close(inferer(image, network).probability, each.mean(0))
    assert len(each.flatten(1).unique(dim=0)) == 5
    assert inferer.added_parameters == 4 * sum(weight.numel() for weight in network.parameters())


def test_mean_field_makes_every_layer_variational():
    inferer = attached(METHODS["mean_field"](), small_network(), torch.randn(1, 1, 4, 4))
    assert inferer.variational.layers == ["0", "3", "5"]
    assert inferer.added_parameters == 40 + 20 + 10


def test_sparse_vi_samples_only_the_weights_with_the_largest_gradients():
    network, image = small_network(), torch.randn(4, 1, 6, 6)
    label = (image > 0).long()
    inferer = attached(METHODS["sparse_vi"](variational_share=0.1), network, image)
    inferer.before_fit(network, [(image, label)])
    weights = [weight.requires_grad_() for index in (0, 3, 5) for weight in network[index].parameters()]
    gradients = torch.autograd.grad(F.cross_entropy(network(image), label[:, 0]), weights)
    largest = torch.cat([part.flatten() for part in gradients]).abs().topk(8).indices  # a tenth of 78
    inferer.variational.draw()
    drawn = [(gaussian(mean) != mean).flatten() for mean, gaussian in inferer.variational.gaussians()]
    assert set(torch.cat(drawn).nonzero()[:, 0].tolist()) == set(largest.tolist())
    assert inferer.added_parameters == 8


@pytest.mark.parametrize(("method", "beta"), [("scratch_gaussian", 2), ("scratch_generalized", 1)])
def test_a_network_from_scratch_learns_the_mean_and_the_noise(method, beta):
    rng, image = np.random.default_rng(0), torch.rand(16, 1, 12, 12)
    std, noise = 0.05 + 0.15 * image, stats.gennorm(beta)
    label = 2 * image + std * torch.from_numpy(noise.rvs(image.shape, rng) / noise.std()).float()
    network = nn.Sequential(nn.Conv2d(1, 8, 1), nn.Tanh(), nn.Conv2d(8, 1, 1))
    model = uqmed.attach(network, task="regression", method=method, example=image)
    found = model.fit([(image, label)], max_epochs=250, learning_rate=0.03).predict(image).distribution
    assert (found.mean - 2 * image).abs().mean() < 0.03
    assert float((found.std / std).median()) == pytest.approx(1, abs=0.15)
    assert float(found.beta.median()) == pytest.approx(beta, abs=0.25)


def test_a_copy_starts_as_the_network_did():
    def build():
        network = small_network()
        nn.init.constant_(network[3].weight, 7)
        return network

    inferer = METHODS["ensemble"](members=2)
    inferer.build_network = build
    assert (attached(inferer, small_network(), torch.randn(1, 1, 4, 4)).others[0][3].weight == 7).all()
