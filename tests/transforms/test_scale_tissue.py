import numpy as np
import pytest
import torch

from uqmed.transforms import ScaleTissue


@pytest.mark.parametrize("side", [40, 400])
def test_the_scale_is_the_tissues_whatever_the_air_the_gain_and_the_brightest_voxels(side):
    rng = np.random.default_rng(0)
    image = np.abs(rng.normal(scale=0.01, size=(2, side, 200, 3)))
    image[:, :30, :80] = rng.normal(1, 0.1, (2, 30, 80, 3))
    image[:, 30, :20] = 30
    image[1] = 700 * image[1] - 50
    scaled = ScaleTissue(0.5)(torch.from_numpy(image)).numpy()
    assert np.median(scaled[:, :30, :80], axis=(1, 2, 3)) == pytest.approx(0.5, abs=0.01)
    assert np.abs(scaled[:, 31:]).mean() < 0.01


def test_a_blank_image_stays_finite():
    assert not ScaleTissue(0.5)(torch.full((1, 4, 4), 7)).any()
