import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from PIL import Image, ImageEnhance
from scipy import ndimage
from skimage.morphology import ball, disk

from uqmed.errors import InputError
from uqmed.transforms import CORRUPTIONS, NotApplicable

ANY_IMAGE = [name for name in CORRUPTIONS if name != "saturation"]


def texture(*shape, sigma=1.5):
    values = ndimage.gaussian_filter(np.random.default_rng(0).random(shape), (0, *[sigma] * (len(shape) - 1)))
    return torch.from_numpy((values - values.min()) / np.ptp(values)).float()


def corrupted(name, image, severity=3, seed=0):
    return CORRUPTIONS[name](severity, seed)({"image": image})["image"]


def change(name, image, severity=3):
    return float((corrupted(name, image, severity) - image).square().mean().sqrt())


@pytest.mark.parametrize(
    ("name", "shape"), [(name, (3, 28, 28)) for name in CORRUPTIONS] + [(name, (1, 20, 16, 12)) for name in ANY_IMAGE]
)
def test_severities_grow_and_stay_in_range(name, shape):
    image = texture(*shape)
    changes = [change(name, image, severity) for severity in range(1, 6)]
    assert changes[0] > 1e-4 and (np.diff(np.log(changes)) > 0.03).all()
    worst = corrupted(name, image, 5)
    assert worst.shape == shape and worst.min() >= 0 and worst.max() <= 1
    assert torch.equal(image, texture(*shape))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_units_and_a_third_axis_of_one_slice_change_nothing(name):
    image = texture(3, 24, 30)
    expected = corrupted(name, image)
    assert torch.allclose(corrupted(name, 3000 * image - 1000), 3000 * expected - 1000, atol=0.01)
    for axis in (1, 3):
        assert torch.equal(corrupted(name, image.unsqueeze(axis)), expected.unsqueeze(axis))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_small_and_large_images_are_hit_alike(name):
    small = texture(3, 28, 28, sigma=2.5)
    large = torch.from_numpy(np.stack([ndimage.zoom(one, 10, mode="reflect", grid_mode=True) for one in small.numpy()]))
    # Interpolation adds some blur of its own to a small image.
    assert change(name, large) == pytest.approx(change(name, small), rel=0.4 if name == "zoom_blur" else 0.3)


@pytest.mark.parametrize("name", ["gaussian_noise", "elastic"])
def test_the_seed_decides(name):
    image = texture(1, 16, 16)
    assert torch.equal(corrupted(name, image, seed=4), corrupted(name, image, seed=4))
    assert not torch.equal(corrupted(name, image, seed=4), corrupted(name, image, seed=5))
    chain = Compose([CORRUPTIONS[name](3)])
    first, second = (chain.set_random_state(1)({"image": image})["image"] for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, chain({"image": image})["image"])


def test_noise_follows_the_range_of_each_modality():
    image = torch.full((2, 100, 100), 0.5)
    image[:, 0, :2] = torch.tensor([0.0, 1.0])
    image[1] *= 500
    spread = (corrupted("gaussian_noise", image, 2) - image).std((1, 2))
    assert spread.tolist() == pytest.approx([0.08, 40], rel=0.03)


@pytest.mark.parametrize(("shape", "footprint"), [((200, 120), disk(9)), ((112, 24, 24), ball(5))])
def test_defocus_is_the_mean_over_a_disc_or_a_ball(shape, footprint):
    image = texture(1, *shape, sigma=3)
    expected = ndimage.convolve(image[0].numpy(), footprint / footprint.sum(), mode="reflect")
    assert np.abs(corrupted("defocus_blur", image, 5)[0].numpy() - expected).max() < 0.02
    assert np.abs(image[0].numpy() - expected).max() > 0.1


def test_defocus_is_round_in_the_world():
    point = torch.zeros(1, 200, 100, 1)
    point[0, 100, 50] = 1
    spot = corrupted("defocus_blur", MetaTensor(point, affine=torch.diag(torch.tensor([1.0, 2, 1, 1]))), 5)
    inside = (spot[0, ..., 0] > spot.max() / 2).nonzero()
    assert (inside.amax(0) - inside.amin(0)).tolist() == pytest.approx([18, 9], abs=2)
    assert spot.affine[1, 1] == 2


def test_zoom_blur_is_the_mean_of_zoomed_copies():
    image, centre = texture(1, 31, 40), np.array([15, 19.5])
    copies = [
        ndimage.affine_transform(image[0].numpy(), np.eye(2) / zoom, centre - centre / zoom, order=1, mode="nearest")
        for zoom in np.geomspace(1.2**-0.5, 1.2**0.5, 12)
    ]
    assert np.allclose(corrupted("zoom_blur", image)[0], np.mean(copies, axis=0), atol=1e-5)


def test_brightness_and_contrast_follow_their_formulas():
    image = texture(1, 12, 12)
    assert torch.allclose(corrupted("brightness", image), (image + 0.3).clamp_max(1))
    around = torch.from_numpy(ndimage.gaussian_filter(image.numpy(), (0, 1.2, 1.2)))
    assert torch.allclose(corrupted("contrast", image), around + 0.3 * (image - around), atol=1e-3)


@pytest.mark.parametrize("name", ANY_IMAGE)
def test_no_scaling_of_the_image_undoes_a_corruption(name):
    image = texture(1, 48, 48)
    assert np.corrcoef(corrupted(name, image, 5).flatten(), image.flatten())[0, 1] < 0.99


def test_saturation_is_close_to_pillows():
    pixels = (texture(3, 32, 32) * 255).round()
    picture = Image.fromarray(pixels.byte().permute(1, 2, 0).numpy())
    expected = np.asarray(ImageEnhance.Color(picture).enhance(1.4)).transpose(2, 0, 1)
    # Pillow's grey weights green most, which shifts all three channels alike.
    difference = corrupted("saturation", pixels, 1).numpy() - expected
    assert np.median(np.ptp(difference, axis=0)) < 1.5


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (texture(1, 8, 8), "grey"),
        (texture(1, 8, 8).expand(3, 8, 8), "grey"),
        (texture(2, 8, 8), "2 modalities"),
        (texture(3, 8, 8, 8), "3 modalities"),
    ],
)
def test_saturation_says_where_it_does_not_apply(image, reason):
    with pytest.raises(NotApplicable, match=reason):
        corrupted("saturation", image)


@pytest.mark.parametrize("shape", [(60, 50), (30, 24, 20)])
def test_elastic_moves_images_masks_and_raters_by_one_field(shape):
    places = torch.from_numpy(np.indices(shape)).float()
    field = corrupted("elastic", places).numpy()
    assert np.sqrt(np.square(field - places.numpy()).mean()) == pytest.approx(0.014 * shape[0], rel=0.15)
    image = texture(2, *shape)
    masks = 3 * (image > 0.5).to(torch.uint8)
    for label, order in ((image, 1), (masks, 0), (masks.float(), 0), (masks.numpy(), 0)):
        moved = CORRUPTIONS["elastic"](3)({"image": image[:1], "label": label})["label"]
        assert type(moved) is type(label) and moved.dtype == label.dtype
        expected = [ndimage.map_coordinates(np.asarray(one), field, order=order, mode="nearest") for one in label]
        assert np.isclose(moved, np.stack(expected), atol=1e-4).mean() > 0.999


def test_elastic_does_not_fold():
    for seed in range(20):
        rows, columns = corrupted("elastic", torch.from_numpy(np.indices((64, 64))).float(), 5, seed).numpy()
        (a, b), (c, d) = np.gradient(rows), np.gradient(columns)
        assert (a * d - b * c).min() > -1e-4


@pytest.mark.parametrize("label", [None, 3, torch.tensor([0, 1, 1])])
def test_a_label_without_extent_is_left_alone(label):
    assert CORRUPTIONS["elastic"](5)({"image": texture(1, 8, 8), "label": label})["label"] is label


def test_bad_input_is_named():
    with pytest.raises(InputError, match="1, 2, 3, 4, 5"):
        CORRUPTIONS["contrast"](6)
    with pytest.raises(InputError, match="channels first"):
        corrupted("contrast", torch.ones(8, 8))
