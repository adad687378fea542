import pytest
import torch
from torch.nn import functional as F

import uqmed
from uqmed.losses import PresenceLoss
from uqmed.networks import MobileUNet, NoduleNet
from uqmed.transforms import OffCentred, WithNeighboursd


@pytest.mark.parametrize(("slices", "below", "above"), [(1, [0], [0]), (2, [1, 0], [1, 0]), (3, [1, 0, 1], [1, 2, 1])])
def test_each_slice_gets_its_neighbours(slices, below, above):
    found = WithNeighboursd("image")({"image": torch.arange(slices).view(1, 1, 1, -1)})["image"]
    assert found[:, 0, 0].tolist() == [list(range(slices)), below, above]


def test_a_patch_is_emptied_only_where_its_object_has_left_the_centre():
    move = OffCentred(prob=1).set_random_state(0)
    small, large = F.pad(torch.ones(1, 4, 4), [30] * 4), F.pad(torch.ones(1, 50, 50), [7] * 4)
    for _ in range(20):
        moved, kept = (move({"image": mask, "label": mask}) for mask in (small, large))
        assert moved["image"].any() and not moved["image"][:, 26:39, 26:39].any() and not moved["label"].any()
        assert torch.equal(kept["label"], large) and torch.equal(kept["image"], large)


def test_empty_slices_teach_only_whether_the_object_is_there():
    torch.manual_seed(0)
    output = NoduleNet(1, 2)(torch.randn(2, 3, 32, 32)).detach().requires_grad_()
    label = torch.zeros(2, 1, 32, 32)
    label[0, :, 14:18, 14:18] = 1
    loss = PresenceLoss(lambda logits, label: F.cross_entropy(logits, label[:, 0].long()), classes=2, weight=1)
    loss(output, label).backward()
    assert output.grad[0, 1].any() and not output.grad[1, :2].any()
    expected = (output[:, 2, 0, 0].sigmoid() - torch.tensor([1, 0])) / 2
    assert torch.allclose(output.grad[:, 2].sum((1, 2)), expected, atol=1e-6)


@pytest.mark.parametrize("network", [NoduleNet(1, 2), MobileUNet(3, 2)], ids=["nodule", "mobile"])
def test_the_shipped_networks_take_any_size_and_a_variational_last_layer(network):
    images = torch.rand(2, 3, 35, 50)
    model = uqmed.attach(network, task="segmentation", method="last_layer", example=images)
    assert model.inferer.variational.layers == ["head"]
    assert torch.equal(model.predict(images).prediction[:, 0].long(), network.eval()(images).argmax(1))
