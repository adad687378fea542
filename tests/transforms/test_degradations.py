import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from uqmed.errors import InputError
from uqmed.transforms import Holesd, LowResolutiond, MotionBlurd


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_low_resolution_is_pillows_bicubic_down_and_up():
    clean = noise(1, 34, 27)
    made = LowResolutiond()({"image": clean})
    assert torch.equal(made["label"], clean[:, :32, :24])
    coarse = Image.fromarray(clean[0, :32, :24].numpy()).resize((6, 8), Image.Resampling.BICUBIC)
    assert np.allclose(made["image"][0], coarse.resize((24, 32), Image.Resampling.BICUBIC), atol=1e-5)


@pytest.mark.parametrize("shape", [(30, 26), (20, 18, 16)])
def test_motion_blur_is_a_convolution_with_a_centred_line(shape):
    clean, kernel = noise(1, *shape), MotionBlurd(seed=3).kernel(len(shape))
    blurred = MotionBlurd(seed=3)({"image": clean})["image"]
    assert np.allclose(blurred[0], ndimage.convolve(clean[0].numpy(), kernel, mode="reflect"), atol=1e-5)
    assert ndimage.center_of_mass(kernel) == pytest.approx([len(kernel) // 2] * len(shape))
    *across, along = np.linalg.eigvalsh(np.cov(np.argwhere(kernel).T, aweights=kernel[kernel > 0], ddof=0))
    assert 5 <= np.sqrt(12 * along) <= 15.5 and max(across) < 0.26


@pytest.mark.parametrize("shape", [(3, 96, 128), (1, 40, 40, 40)])
def test_holes_hide_their_share_and_keep_the_rest(shape):
    clean = noise(*shape) + 1
    image = Holesd(share=0.2)({"image": clean})["image"]
    assert image[-1].mean() == pytest.approx(0.2, abs=0.04)
    assert torch.equal(image[:-1], clean * (1 - image[-1]))


@pytest.mark.parametrize("kind", [LowResolutiond, MotionBlurd, Holesd])
def test_in_2d_a_slice_is_degraded_alike_alone_and_in_a_stack(kind):
    stack = noise(1, 24, 24, 3)
    assert torch.allclose(
        kind(spatial_dims=2)({"image": stack})["image"][..., 1], kind()({"image": stack[..., 1]})["image"], atol=1e-6
    )


@pytest.mark.parametrize("kind", [MotionBlurd, Holesd])
def test_each_call_draws_anew_and_each_case_has_its_own_draw(kind):
    degrade, data = kind(), {"image": noise(1, 32, 32)}
    first = degrade.for_case("a")(data)["image"]
    assert not torch.equal(degrade(data)["image"], degrade(data)["image"])
    assert torch.equal(degrade.for_case("a")(data)["image"], first)
    assert not torch.equal(degrade.for_case("b")(data)["image"], first)


def test_a_volume_too_thin_to_reduce_is_refused():
    with pytest.raises(InputError, match="spatial_dims 2"):
        LowResolutiond()({"image": noise(1, 8, 8, 3)})
