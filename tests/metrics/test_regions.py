import numpy as np
import pytest
import torch
from scipy import ndimage

from uqmed.metrics import regions


def ring():
    image = torch.zeros(1, 1, 9, 9)
    image[..., 2:7, 2:7] = 1
    head = image > 0
    image[..., 4, 4] = 0
    return image, head


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (4000, -1000)])
def test_the_foreground_has_its_holes_filled_in_any_units(gain, offset):
    image, head = ring()
    assert torch.equal(regions.foreground(gain * image + offset, image.shape[2:], 0.08), head)


@pytest.mark.parametrize("axis", [2, 3, 4])
@pytest.mark.parametrize("slices", [1, 3])
def test_a_hole_that_runs_through_a_slab_is_filled(axis, slices):
    image, head = (torch.stack([maps] * slices, dim=axis) for maps in ring())
    assert torch.equal(regions.foreground(image, image.shape[2:], 0.08), head)


def test_one_bright_voxel_does_not_shrink_the_foreground():
    image = torch.zeros(1, 1, 50, 50)
    image[..., 10:40, 10:40], image[..., 20, 20] = 1, 1000
    assert regions.foreground(image, image.shape[2:], 0.08).sum() == 900


def test_the_foreground_comes_on_the_outputs_grid():
    assert regions.foreground(ring()[0], torch.Size((18, 18)), 0.08).sum() == 100


def test_a_blank_image_or_no_level_takes_every_voxel():
    assert regions.foreground(torch.zeros(1, 1, 3, 3), torch.Size((3, 3)), 0.08).all()
    assert regions.foreground(ring()[0], torch.Size((9, 9)), None).all()


@pytest.mark.parametrize("size", [(40, 40), (20, 14, 12)])
def test_near_means_within_five_voxels_of_any_structure(size):
    masks = torch.rand(1, 2, *size) < 0.001
    expected = ndimage.distance_transform_edt(~masks[0].any(0)) <= 5
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(regions.near(masks)[0, 0], expected)
