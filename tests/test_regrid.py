import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

from uqmed.errors import InputError
from uqmed.regrid import Grid, Regrid
from uqmed.transforms import MatchChannelsd, Patchd, Respaced, ScaleSlicesd


def grid(image):
    return Grid(image.shape[1:], image.affine.numpy())


def oblique(values, seed, shear=0.0):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() @ [[0.9, shear, 0], [0, 1.3, 0], [0, 0, 2.0]]
    affine[:3, 3] = [30, -100, 7]
    return MetaTensor(values, affine=torch.from_numpy(affine))


def position_map(image):
    """Each voxel's world coordinates, which any correct linear resampling keeps."""
    indices = torch.stack(torch.meshgrid(*map(torch.arange, image.shape[1:]), indexing="ij")).double()
    return torch.einsum("ab,bijk->aijk", image.affine[:3, :3], indices) + image.affine[:3, 3, None, None, None]


@given(st.integers(0, 1000))
def test_reorienting_cropping_and_padding_are_undone_without_changing_a_bit(seed):
    image = oblique(torch.rand(2, 5, 6, 7), seed)
    steps = [transforms.Orientation("RAS", labels=None), transforms.SpatialPad((9, 9, 9)), transforms.Flip(1)]
    moved = transforms.Compose(steps)(image)
    assert torch.equal(Regrid(grid(moved), grid(image))(moved.as_tensor()[None])[0], image.as_tensor())
    assert torch.equal(Regrid(grid(image), grid(moved))(image.as_tensor()[None], 0)[0], moved.as_tensor())


@pytest.mark.parametrize("shear", [0, 0.4])
@pytest.mark.parametrize(
    "transform",
    [
        transforms.Spacing((0.7, 0.8, 0.9)),
        transforms.Resize((20, 17, 30)),
        lambda x: Respaced("x", [0.5, 0.6])({"x": x})["x"],
    ],
)
def test_a_value_comes_back_to_its_own_place_in_the_world(transform, shear):
    image = oblique(torch.zeros(1, 12, 13, 14), 1, shear)
    moved = transform(image)
    back = Regrid(grid(moved), grid(image))(position_map(moved)[None])[0]
    # Averaging over a coarser voxel is off centre by a twentieth of it.
    assert (back - position_map(image))[:, 3:-3, 3:-3, 3:-3].abs().max() < 0.12


@pytest.mark.parametrize("size", [(30, 21), (5, 4)])
def test_resizing_equals_torchs_smoothed_interpolation(size):
    image = MetaTensor(torch.rand(1, 17, 12, 1))
    found = Regrid(grid(image), grid(transforms.Resize((*size, 1))(image)))(image.as_tensor()[None])
    assert torch.allclose(
        found[..., 0], F.interpolate(image.as_tensor()[None, ..., 0], size, mode="bilinear", antialias=True), atol=1e-5
    )


def test_labels_are_never_mixed():
    image = MetaTensor(torch.tensor([0, 4], dtype=torch.uint8).repeat(8).view(1, 4, 4, 1))
    found = Regrid(grid(image), grid(transforms.Resize((7, 9, 1))(image.float())))(image.as_tensor()[None])
    assert found.dtype == torch.uint8 and found.unique().tolist() == [0, 4]


def test_grey_and_colour_are_matched_and_other_channels_refused():
    grey = MetaTensor(torch.rand(1, 3, 3, 1))
    colour = MatchChannelsd("x", 3)({"x": grey})["x"]
    assert torch.equal(MatchChannelsd("x", 1)({"x": colour})["x"], grey)
    with pytest.raises(InputError, match="3 channels or modalities, and the network takes 1"):
        MatchChannelsd("x", 1)({"x": MetaTensor(torch.rand(3, 3, 3, 1))})


def test_a_slice_is_scaled_alike_alone_and_in_a_stack():
    stack = MetaTensor(torch.rand(1, 4, 4, 3) * torch.tensor([1.0, 50, 0]))
    scaled = ScaleSlicesd("x")({"x": stack})["x"]
    assert torch.equal(scaled[..., 1:2], ScaleSlicesd("x")({"x": stack[..., 1:2]})["x"])
    assert scaled.amax((0, 1, 2)).tolist() == [1, 1, -1]


@pytest.mark.parametrize("random", [True, False])
def test_a_patch_shows_the_object(random):
    label = torch.zeros(1, 50, 6)
    label[0, 41, 2] = 1
    for _ in range(10):
        patch = Patchd(8, random=random)({"image": 3 * label, "label": label})
        assert patch["label"].shape == (1, 8, 8) and patch["label"].sum() == 1
        assert torch.equal(patch["image"], 3 * patch["label"])
