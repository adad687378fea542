import nibabel as nib
import numpy as np
import torch
from monai.transforms import NormalizeIntensityd
from PIL import Image

from uqmed.data import Case
from uqmed.datasets import CaseReader
from uqmed.structures.masks import whole
from uqmed.transforms import Brightnessd, Elasticd, GaussianNoised


def outlined(folder, name):
    disc = (np.hypot(*(np.indices((64, 64)) - 30)) < 15).astype(np.uint8) * 255
    Image.fromarray(disc).save(path := folder / "disc.png")
    return Case(name, name, (path,), (path, path))


def test_a_case_is_corrupted_alike_in_any_order_and_keeps_its_hash(tmp_path):
    reader, noise = CaseReader(dict, labels="mask"), GaussianNoised(3)
    first, other, again = (reader.corrupted(outlined(tmp_path, name), noise) for name in "aba")
    assert torch.equal(first.inputs, again.inputs) and not torch.equal(first.inputs, other.inputs)
    clean = reader.sample(outlined(tmp_path, "a"), labelled=True)
    assert first.content == clean.content and first.label.masks[0].dice(clean.label.masks[0]) == 1


def test_corruption_comes_before_preprocessing(tmp_path):
    reader = CaseReader(NormalizeIntensityd("image"), labels="mask")
    sample = reader.corrupted(outlined(tmp_path, "a"), Brightnessd(2))
    assert round(float(sample.image.min())) == 51 and abs(sample.inputs.mean()) < 1e-4


def test_masks_follow_a_deformed_image(tmp_path):
    reader, case = CaseReader(dict, labels="mask"), outlined(tmp_path, "a")
    sample = reader.corrupted(case, Elasticd(5))
    (mask,), (clean,) = sample.label.masks, reader.sample(case, labelled=True).label.masks
    assert (mask - clean).count + (clean - mask).count > 60
    assert (mask.within(whole(sample.label.shape)) != (sample.image[0, 0] > 127).numpy()).sum() < 10
    assert [rater[0].dice(mask) for rater in sample.label.raters] == [1, 1]


def test_a_deformed_label_image_is_covered_only_where_it_has_data(tmp_path):
    values = np.random.default_rng(0).random((32, 32, 8), dtype=np.float32) + 1
    nib.save(nib.Nifti1Image(values, np.eye(4)), tmp_path / "image.nii")
    nib.save(nib.Nifti1Image(values[:20], np.eye(4)), tmp_path / "label.nii")
    case = Case("a", "a", (tmp_path / "image.nii",), (tmp_path / "label.nii",))
    sample = CaseReader(dict, labels="image").corrupted(case, Elasticd(5))
    assert 0.5 < sample.covered.float().mean() < 0.7
    assert torch.allclose(sample.label[sample.covered], sample.image[sample.covered], atol=1e-3)
