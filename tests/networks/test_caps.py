import pytest
import torch

from uqmed.networks import PaperCap, SmallCap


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
