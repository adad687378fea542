from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage

from uqmed.networks import PaperCap, SmallCap
from uqmed.networks.caps import fine_details


def test_the_papers_cap_has_the_papers_size():
    assert sum(parameter.numel() for parameter in PaperCap(2, 1, 1).parameters()) == 2_568_920


@pytest.mark.parametrize("size", [(7,), (7, 5), (5, 3, 1)])
def test_the_small_cap_starts_as_the_identity_with_constant_heads(size):
    image, output, features = (torch.randn(2, channels, *size) for channels in (3, 2, 4))
    heads = SmallCap(len(size), 3, 2, 4)(image, output, features)
    assert torch.equal(heads, torch.cat([output, 0 * output, 0 * output], dim=1))


@pytest.mark.parametrize("size", [(7, 5), (3, 3, 2)])
def test_the_papers_cap_gives_three_heads_from_the_output_alone(size):
    cap, output = PaperCap(len(size), 3, 2).eval().requires_grad_(False), torch.randn(1, 2, *size)
    first, second = (cap(torch.randn(1, 3, *size), output) for _ in range(2))
    assert first.shape == (1, 6, *size)
    assert torch.equal(first, second)


@pytest.mark.parametrize("size", [(7, 5), (5, 4, 3)])
def test_fine_details_hold_the_local_energy_of_the_high_pass_and_of_the_change(size):
    image, output = torch.rand(2, 1, 1, *size)
    smooth = partial(ndimage.uniform_filter, size=3, mode="nearest")
    found, own = fine_details(image, output, torch.tensor(0.1))[0], output[0, 0].numpy()
    for energy, base in zip(found[2:], (smooth(own), image[0, 0].numpy()), strict=True):
        assert np.allclose((3 * energy - 1.5).exp() - 0.005, smooth((10 * (own - base)) ** 2), rtol=1e-3, atol=1e-4)
