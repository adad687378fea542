import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.metrics import f1_score
from torch.nn import functional as F

from uqmed import categorical
from uqmed.errors import InputError


def random_logits(channels):
    return 3 * torch.randn(2, channels, 5, 4, generator=torch.Generator().manual_seed(channels))


@pytest.mark.parametrize(
    ("activation", "channels", "exclusive"), [(None, 1, False), (None, 3, True), ("sigmoid", 3, False)]
)
def test_several_channels_mean_softmax_unless_told_otherwise(activation, channels, exclusive):
    assert categorical.is_exclusive(activation, channels) is exclusive


@pytest.mark.parametrize(("activation", "message"), [("softmax", "several output channels"), ("tanh", "'tanh'")])
def test_an_impossible_activation_is_refused(activation, message):
    with pytest.raises(InputError, match=message):
        categorical.is_exclusive(activation, 1)


def test_entropy_of_classes_matches_scipy():
    logits = random_logits(3)
    expected = stats.entropy(special.softmax(logits.numpy(), 1), axis=1)
    np.testing.assert_allclose(categorical.entropy(logits, True)[:, 0], expected, atol=1e-5)


def test_entropy_of_labels_matches_scipy():
    logits = random_logits(3)
    expected = stats.bernoulli.entropy(special.expit(logits.double().numpy()))
    np.testing.assert_allclose(categorical.entropy(logits, False), expected, atol=1e-5)


@pytest.mark.parametrize("exclusive", [True, False])
def test_saturated_logits_have_no_entropy(exclusive):
    assert categorical.entropy(torch.tensor([[[1e4], [-1e4]]]), exclusive).abs().max() == 0


@pytest.mark.parametrize("classes", [2, 4])
def test_masks_give_back_the_argmax(classes):
    logits = random_logits(classes)
    assert torch.equal(categorical.to_label_map(categorical.masks(logits, True)).long(), logits.argmax(1, keepdim=True))


def test_nll_of_classes_is_the_cross_entropy():
    logits, label = random_logits(3), random_logits(4)[:, :3].argmax(1)
    nll = categorical.negative_log_likelihood(logits, categorical.reference_masks(label, logits.shape, True), True)
    torch.testing.assert_close(nll[:, 0], F.cross_entropy(logits, label, reduction="none"))


def test_dice_matches_scikit_learn():
    first, second = (random_logits(2)[:1] > 0).split(1, dim=1)
    assert float(categorical.dice(first, second)) == pytest.approx(f1_score(first.flatten(), second.flatten()))


def test_two_empty_masks_have_no_dice_and_one_empty_mask_scores_zero():
    empty = torch.zeros(1, 1, 3, dtype=torch.bool)
    assert categorical.dice(empty, empty).isnan() and categorical.dice(empty, ~empty) == 0


def test_a_label_map_and_its_one_hot_form_give_the_same_masks():
    logits = random_logits(3)
    label = logits.argmax(1)
    for form in (label, label[:, None].float(), F.one_hot(label, 3).movedim(-1, 1)):
        assert torch.equal(categorical.reference_masks(form, logits.shape, True), categorical.masks(logits, True))


@pytest.mark.parametrize(("value", "channels"), [(3, 3), (255, 1), (-1, 2), (0.5, 1), (float("nan"), 2)])
def test_a_label_value_without_a_class_is_refused_by_name(value, channels):
    with pytest.raises(InputError, match=f"value {value:g},"):
        categorical.reference_masks(torch.full((1, 1, 2), value), torch.Size((1, channels, 2)), channels > 1)


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(InputError, match=r"\(1, 1, 4, 5\)"):
        categorical.reference_masks(torch.zeros(1, 1, 4, 5), torch.Size((1, 2, 4, 4)), True)
