import numpy as np
import pytest
import torch
from scipy import ndimage

from uqmed.calibration.appearance import appearance, sketch
from uqmed.calibration.slices import runs_of_slices


def smooth(seed, shape, sigma=3):
    return torch.from_numpy(ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)).float()


@pytest.mark.parametrize("shape", [(1, 70, 90), (3, 64, 64), (2, 40, 33, 50), (1, 20, 20, 1)])
def test_units_flips_and_axis_order_change_no_statistic(shape):
    image = smooth(0, shape)[None]
    stored_otherwise = 300 * image.flip(2).transpose(2, 3) + 10
    torch.testing.assert_close(appearance(stored_otherwise), appearance(image), atol=5e-3, rtol=0)


def test_a_finer_copy_looks_the_same_and_a_coarse_one_does_not():
    image = smooth(0, (1, 64, 64))[None]
    fine = image.repeat_interleave(5, 2).repeat_interleave(3, 3)
    torch.testing.assert_close(appearance(fine), appearance(image), atol=1e-3, rtol=0)
    assert (appearance(image[..., ::2, ::2]) - appearance(image)).abs().max() > 0.5


@pytest.mark.parametrize("size", [(50,), (5, 70), (9, 8, 7), (1, 1)])
def test_any_image_has_finite_statistics(size):
    found = appearance(torch.stack([torch.rand(3, *size), torch.zeros(3, *size), torch.full((3, *size), 7.0)]))
    assert found.shape == (3, 17) and found.isfinite().all()


def test_slices_of_a_few_volumes_are_told_from_pictures_of_many():
    volumes = [smooth(seed, (40, 40, 10), 2) for seed in range(40)]
    slices = [sketch(volume[None, None, ..., index]) for volume in volumes[:4] for index in range(10)]
    assert runs_of_slices(slices).tolist() == np.repeat(np.arange(4), 10).tolist()
    assert runs_of_slices([sketch(volume[None, None, ..., 0]) for volume in volumes]) is None
    assert sketch(volumes[0][None, None]) == ""
