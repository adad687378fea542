"""Prediction takes each step once, in memory that grows with neither the samples nor the intermediate maps."""

import gc
from itertools import combinations

import pytest
import torch
from monai.inferers import SliceInferer, SlidingWindowInferer
from torch import nn

from tests.inferers.makers import attached, frozen, small_network
from tests.predictions import categorical as predicted
from tests.predictions import regrid
from uqmed import categorical
from uqmed.inferers import BayesCapInferer, LastLayerInferer, VVLInferer, Windows
from uqmed.inferers.samples import SampleAverage, agreements
from uqmed.networks.convolutions import quick_convolutions


def live_bytes():
    """Of the tensors with more than a few numbers."""
    storages = (tensor.untyped_storage() for tensor in gc.get_objects() if type(tensor) is torch.Tensor)
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.nbytes() > 4000}.values())


def sampled_head():
    return frozen(*small_network(2, 3), nn.Tanh())


@pytest.mark.parametrize(("method", "few"), [(VVLInferer, 3), (LastLayerInferer, 16)])
def test_memory_in_windows_does_not_grow_with_the_samples(method, few):
    def held_at_the_last_call(samples):
        network, image = sampled_head(), torch.randn(1, 1, 32, 16, 16)
        window = SlidingWindowInferer(16, overlap=0)
        inferer = attached(method(samples=samples, window=window), network, image)
        calls, held = [], []
        network.register_forward_hook(lambda *_: calls.append(None))
        inferer(image, network)
        network.register_forward_hook(lambda *_: (len(calls) == 2 * count and held.append(live_bytes())) or None)
        count = len(calls)
        gc.collect()
        before = live_bytes()
        inferer(image, network)
        return held[0] - before

    assert held_at_the_last_call(2 * few) == held_at_the_last_call(few)


@pytest.mark.parametrize("exclusive", [True, False])
@pytest.mark.parametrize("count", [2, 9, 12])
def test_agreement_takes_the_pairs_that_are_at_most_eight_apart(exclusive, count):
    samples, average = torch.randn(count, 2, 3, 7, 5), SampleAverage(exclusive)
    for sample in samples:
        average.add(sample)
    masks = [categorical.masks(sample, exclusive) for sample in samples]
    pairs = [categorical.dice(masks[a], masks[b]) for a, b in combinations(range(count), 2) if b - a <= 8]
    torch.testing.assert_close(agreements(average.overlaps)["agreement"], torch.stack(pairs).mean((0, 2)))


def test_stacks_of_samples_over_slices_give_what_whole_passes_do():
    network, image = frozen(*small_network(), nn.Tanh()), torch.randn(2, 1, 6, 5, 7)
    options = {"sigma": 1.0, "samples": 11, "window": Windows(2)}
    found = attached(LastLayerInferer(**options), network, image[..., 0])(image, network)
    expected = attached(VVLInferer(layers="last", **options), network, image[..., 0])(image, network)
    torch.testing.assert_close(dict(found) | {"features": 0}, dict(expected) | {"features": 0})


@pytest.mark.parametrize("method", [BayesCapInferer, LastLayerInferer, VVLInferer])
@pytest.mark.parametrize(
    ("dims", "window", "theirs"),
    [
        (2, Windows(2), SliceInferer(roi_size=(9, 8), spatial_dim=2, sw_batch_size=4)),
        (3, Windows(3, 8), SlidingWindowInferer(8, mode="gaussian")),
        (3, SlidingWindowInferer(8), SlidingWindowInferer(8)),
    ],
)
def test_the_plain_output_has_the_bits_that_monais_windows_give(method, dims, window, theirs):
    network, image = small_network(2, dims), torch.randn(1, 1, 9, 8, 19)
    inferer = attached(method(window=window), network, image if dims == 3 else image[..., 0])
    assert torch.equal(inferer(image, network).raw, theirs(image, network))


@pytest.mark.parametrize(("method", "passes"), [(BayesCapInferer, 1), (LastLayerInferer, 1), (VVLInferer, 6)])
def test_a_batch_of_single_slices_takes_one_call_for_each_pass(method, passes):
    network, image, calls = small_network(), torch.randn(3, 1, 6, 5, 1), []
    network[3].register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    inferer = attached(method(window=Windows(2)), network, image[..., 0])
    calls.clear()
    inferer(image, network)
    assert calls == [3] * passes


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv3d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2),
        lambda: nn.Conv3d(2, 4, 3, padding="same"),
        lambda: nn.Conv3d(2, 4, (3, 1, 3), padding=1, padding_mode="reflect", bias=False),
        lambda: nn.ConvTranspose3d(2, 2, 3, stride=(2, 2, 1), padding=1, output_padding=(1, 0, 0), dilation=(1, 1, 2)),
        lambda: nn.ConvTranspose3d(2, 2, 2, stride=2, groups=2),
    ],
)
def test_quick_convolutions_change_only_the_last_bits(build):
    layer, image = build(), torch.randn(1, 2, 6, 5, 7)
    with quick_convolutions(image):
        quick = layer(image)
    plain = layer(image)
    torch.testing.assert_close(quick, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().mean(), layer.weight) for each in (quick, plain)))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_pruned_prediction_has_the_same_maps(classes, labelled):
    logits, plain = torch.randn(2, 1, classes, 5, 4)
    whole = predicted(logits, plain_logits=plain)
    moved = whole.pruned(labelled=labelled, postprocessed=False).resampled(regrid((5, 4), (5, 4)))
    assert len(moved.logits) == classes - 1
    for name in ("output", "uncertainty", "structure_probability"):
        assert torch.equal(getattr(moved, name), getattr(whole, name))


def test_the_masks_stay_the_networks_under_a_postprocessing_that_names_none():
    logits, plain = torch.randn(2, 1, 2, 5, 4)
    prediction = predicted(logits, plain_logits=plain).pruned(labelled=False, postprocessed=True)
    assert torch.equal(prediction.resampled(regrid((5, 4), (5, 4)), plain).labels.bool(), plain[:, 1:] > plain[:, :1])
