import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from uqmed.data import Case
from uqmed.datasets.degraded import DegradedReader, count_channels
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.networks.restoration import RestorationNet
from uqmed.regrid import Regrid
from uqmed.transforms import CORRUPTIONS, Holesd, LowResolutiond, MotionBlurd, SliceLastd

CLEAN = (ndimage.gaussian_filter(np.random.default_rng(0).random((32, 40)), 1) * 900 - 200).astype(np.float32)
OBLIQUE = np.array([[0, -0.8, 1.2, 5], [0.7, 0, 0, -9], [0, 0.6, 1.6, 3], [0, 0, 0, 1]])


@pytest.fixture
def case(tmp_path):
    def saved(name, values, affine=OBLIQUE):
        if values.ndim == 3:
            nib.save(nib.Nifti1Image(values, affine), path := tmp_path / f"{name}.nii")
        else:
            Image.fromarray(values).save(path := tmp_path / f"{name}.tiff")
        return path

    def case(*images, label=None, label_affine=OBLIQUE):
        labels = () if label is None else (saved("label", label, label_affine),)
        return Case("a", "a", tuple(saved(index, image) for index, image in enumerate(images)), labels)

    return case


def reader(degradation, simulate=False, **options):
    return DegradedReader(SliceLastd("image"), degradation=degradation, simulate=simulate, channels=1, **options)


def test_a_really_coarse_image_gives_the_inputs_of_the_simulation(case):
    simulated = reader(LowResolutiond(), True).sample(case(CLEAN), labelled=True)
    coarse = np.asarray(Image.fromarray(CLEAN).resize((10, 8), Image.Resampling.BICUBIC))
    real = reader(LowResolutiond()).sample(case(coarse, label=CLEAN), labelled=True)
    assert torch.allclose(real.inputs, simulated.inputs, atol=1e-4)
    assert torch.allclose(real.label, simulated.label, atol=1e-4)
    assert np.allclose(real.units.undo(real.label)[0, 0], CLEAN, atol=1e-3)


def test_what_lies_in_the_holes_never_reaches_the_network(case):
    simulated = reader(Holesd(), True).sample(case(CLEAN), labelled=True)
    holes = simulated.inputs[0, 1, ..., 0].numpy() > 0
    spoilt = np.where(holes, np.float32(1e4), CLEAN)
    assert torch.equal(reader(Holesd(), True).sample(case(spoilt), labelled=False).inputs, simulated.inputs)
    real = reader(Holesd()).sample(case(spoilt, holes.astype(np.uint8) * 255), labelled=False)
    assert torch.equal(real.inputs, simulated.inputs)


def test_a_blurred_image_is_not_blurred_again(case):
    sample = reader(MotionBlurd()).sample(case(CLEAN), labelled=False)
    assert np.allclose(sample.inputs[0, 0, ..., 0], (CLEAN - CLEAN.min()) / np.ptp(CLEAN), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dims", "fine"),
    [((12, 14, 9), 2, (48, 56, 9)), ((12, 14, 9), 3, (48, 56, 36)), ((1, 14, 12), 2, (1, 56, 48))],
)
def test_the_finer_grid_overlays_the_input(case, shape, dims, fine):
    def world(affine, shape):
        return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1.0, 2.0, 3.0]

    sample = reader(LowResolutiond(spatial_dims=dims)).sample(case(world(OBLIQUE, shape)), labelled=False)
    shown = sample.units.undo(Regrid(sample.network_grid, sample.own_grid)(sample.inputs))[0, 0].numpy()
    inner = tuple(slice(8, -8) if side > coarse else slice(None) for side, coarse in zip(fine, shape, strict=True))
    assert shown.shape == fine and np.allclose(shown[inner], world(sample.grid.affine, fine)[inner], atol=1e-3)


def test_a_cropped_volume_keeps_its_place(case):
    volume = np.stack([CLEAN, -CLEAN], axis=-1)
    sample = reader(MotionBlurd(spatial_dims=2), True, crop_size=16).sample(case(volume), labelled=True)
    assert np.allclose(sample.grid.affine[:, 3], OBLIQUE @ [8, 12, 0, 1], atol=1e-5)
    assert np.allclose(sample.units.undo(sample.label)[0, 0], volume[8:24, 12:28], atol=1e-3)


@pytest.mark.parametrize("name", ["gaussian_noise", "elastic"])
def test_pairs_with_holes_can_be_corrupted(case, name):
    holes = np.zeros(CLEAN.shape, np.uint8)
    holes[8:16, 8:20] = 1
    pair = case(np.where(holes, np.float32(1e6), CLEAN), holes, label=CLEAN)
    sample = reader(Holesd()).corrupted(pair, CORRUPTIONS[name](3))
    known = sample.inputs[:, 1:, ..., 0] == 0
    assert (sample.image - sample.label)[known].abs().mean() < (1e-4 if name == "elastic" else 0.15)
    assert count_channels([pair], Holesd(), False, Limits()) == 1


@pytest.mark.parametrize(
    ("degradation", "images", "label", "message"),
    [
        (Holesd(), [CLEAN], CLEAN, "image_2"),
        (Holesd(), [CLEAN, np.ones((32, 40), np.uint8)], CLEAN, "covers the whole image"),
        (Holesd(), [CLEAN, np.ones((8, 8), np.uint8)], CLEAN, "does not fit"),
        (LowResolutiond(), [CLEAN], CLEAN, "4 times finer"),
        (LowResolutiond(), [CLEAN[..., None]], CLEAN[..., None], "4 times finer"),
        (LowResolutiond(), [CLEAN * 0 + 7], np.tile(CLEAN, (4, 4)), "blank"),
        (None, [CLEAN], CLEAN / 900, "another scale"),
        (None, [CLEAN], None, "no label"),
    ],
)
def test_bad_pairs_are_refused(case, degradation, images, label, message):
    with pytest.raises(InputError, match=message):
        reader(degradation).pair(case(*images, label=label))


def test_a_result_beyond_the_limits_is_refused(case):
    with pytest.raises(InputError, match="max_pixels"):
        reader(LowResolutiond(), limits=Limits(max_pixels=5000)).sample(case(CLEAN), labelled=False)


@pytest.mark.parametrize("size", [(5, 19), (9, 6, 3)])
def test_the_network_takes_any_size_and_changes_only_holes(size):
    torch.manual_seed(0)
    image, holes = torch.rand(2, 3, *size), torch.rand(2, 1, *size) > 0.7
    network = RestorationNet(len(size), 3, 4, masked=True)
    restored = network(torch.cat([image * ~holes, holes], dim=1))
    assert torch.equal(restored * ~holes, image * ~holes)
    assert torch.equal(restored, network(torch.cat([image, holes], dim=1)))
