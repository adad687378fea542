import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.data import folders
from tests.data.folders import AFFINE, CT_AFFINE, ONE, by_rater
from tests.io.makers import FLIP_XY, make_affine, make_volume, reorient, write_dicom_series, write_nifti
from uqmed.data import Case, content_hash, load_case
from uqmed.errors import InputError
from uqmed.io import Scan, paste, read_image
from uqmed.structures import Structures

CT = make_volume((140, 135, 24)) * 10 - 1000


def case_of(*images, labels=(), **fields):
    return Case("case-7", "patient", images, labels, **fields)


def at(index, affine=CT_AFFINE):
    return tuple((FLIP_XY @ affine @ (*index, 1))[:3])


def scaled(values):
    values = values - values.min(axis=(0, 1))
    return np.rint(values / values.max(axis=(0, 1)) * 255)


def test_modalities_are_channels_on_the_first_grid(tmp_path):
    second = make_volume(seed=3)
    turned = write_nifti(tmp_path / "b.nii", *reorient(second, AFFINE, (2, 0, 1), (True, False, False)))
    loaded = load_case(case_of(folders.volume(tmp_path / "a.nii", seed=0), turned), labels=None)
    assert np.array_equal(loaded.image.array, [make_volume(), second])
    assert loaded.grid is loaded.image and loaded.label is None


def test_a_label_image_is_resampled_and_says_where_it_has_data(tmp_path):
    label = write_nifti(tmp_path / "t2.nii", make_volume(seed=3)[:4], AFFINE)
    loaded = load_case(case_of(folders.volume(tmp_path / "t1.nii"), labels=(label,)), labels="image")
    assert np.allclose(loaded.label[0, :4], make_volume(seed=3)[:4], atol=1e-3)
    assert loaded.covered[:4].all() and not loaded.covered[4:].any()


def test_raters_are_stacked(tmp_path):
    labels = folders.mask(tmp_path / "1.nii", 255), folders.mask(tmp_path / "2.nii", 0)
    loaded = load_case(case_of(folders.volume(tmp_path / "a.nii"), labels=labels), labels=ONE)
    assert np.array_equal(by_rater(loaded), [make_volume() > 60, np.zeros((7, 6, 5))])


def test_a_label_that_the_data_set_does_not_declare_is_refused(tmp_path):
    case = case_of(folders.volume(tmp_path / "a.nii"), labels=(folders.mask(tmp_path / "m.nii", 2),))
    declared, other = Structures.parse({"a": 1, "b": 2}), Structures.parse({"a": 1, "b": 3})
    masks = load_case(replace(case, naming=declared), labels=other).annotation.masks
    assert [mask.count for mask in masks] == [0, (make_volume() > 60).sum()]
    with pytest.raises(InputError, match=r"m\.nii holds the label value 2, .* the data set has 1, 3"):
        load_case(replace(case, naming=other), labels=declared)


def test_a_declared_value_that_a_nameless_model_lacks_is_refused(tmp_path):
    case = case_of(folders.volume(tmp_path / "a.nii"), labels=(folders.mask(tmp_path / "m.nii", 7),))
    with pytest.raises(InputError, match="label value 7, which is no structure: the model has 1, 2"):
        load_case(replace(case, naming=Structures.parse({"a": 5, "b": 7})), labels=Structures.numbered(2))


def test_white_may_be_the_declared_foreground(tmp_path):
    case = case_of(folders.volume(tmp_path / "a.nii"), labels=(folders.mask(tmp_path / "m.nii", 255),))
    assert by_rater(load_case(replace(case, naming=Structures.parse({"a": 255})), labels=ONE)).any()


@pytest.mark.parametrize(("fields", "cause"), [({"problem": "Broken."}, "Broken"), ({}, "case-7 has no label")])
def test_known_faults_are_raised_on_loading(tmp_path, fields, cause):
    with pytest.raises(InputError, match=cause):
        load_case(case_of(folders.volume(tmp_path / "a.nii"), **fields), labels=ONE)


def test_the_hash_depends_on_the_voxels_only(tmp_path):
    write_dicom_series(tmp_path / "dicom", *reorient(make_volume(), AFFINE, (1, 2, 0), (False, True, False)))
    same = [read_image(path) for path in (tmp_path / "dicom", folders.volume(tmp_path / "a.nii", seed=0))]
    assert content_hash(same[0]) == content_hash(same[1]) != content_hash(Scan(same[1].array + 1, AFFINE))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flips", [(False, False, False), (True, False, True), (False, True, False)])
def test_a_position_gives_the_same_axial_patches_in_any_orientation(tmp_path, order, flips):
    affine = make_affine((-0.7, -0.7, 2.5), (8, -5, 12))
    marks = (CT > 100).astype(np.uint8)
    ct, label = (
        write_nifti(tmp_path / name, *reorient(array, affine, order, flips))
        for name, array in (("ct.nii", CT), ("mask.nii", marks))
    )
    loaded = load_case(case_of(ct, labels=(label,), position=at((69.5, 66.2, 10), affine)), labels=ONE)
    window = np.s_[6:134, 2:130, 2:19]
    assert np.array_equal(loaded.image.array[0], scaled(CT[window]))
    assert np.array_equal(by_rater(loaded)[0], marks[window])
    assert np.allclose(loaded.image.affine @ (64, 64, 8, 1), affine @ (70, 66, 10, 1), atol=0.01)
    expected = np.zeros_like(marks)
    expected[window] = marks[window]
    assert np.array_equal(
        paste(by_rater(loaded), loaded.image, loaded.grid)[0], reorient(expected, affine, order, flips)[0]
    )


def test_a_patch_is_padded_beside_the_scan_and_ends_with_its_slices(tmp_path):
    ct = write_nifti(tmp_path / "ct.nii", CT + 2000, CT_AFFINE)
    loaded = load_case(case_of(ct, labels=(ct,), position=at((3, 134, 1))), labels="image")
    expected = np.zeros((128, 128, 10))
    expected[61:, :65] = scaled(CT[:67, 70:, :10])
    assert np.array_equal(loaded.image.array[0], expected)
    assert np.array_equal(loaded.label[0, 61:, :65], CT[:67, 70:, :10] + 2000)
    assert loaded.covered.sum() == loaded.covered[61:, :65].sum() == 67 * 65 * 10


def test_a_flat_slice_is_black(tmp_path):
    ct = write_nifti(tmp_path / "ct.nii", np.full((9, 9, 3), 40, np.int16), CT_AFFINE)
    assert not load_case(case_of(ct, position=at((4, 4, 1))), labels=None).image.array.any()


@pytest.mark.parametrize("index", [(-1, 5, 5), (5, 135, 5), (5, 5, 23.6), (1e90, 0, 0)])
def test_a_position_outside_the_scan_is_refused(tmp_path, index):
    with pytest.raises(InputError, match=r"of case case-7 lies outside .*z -101\.2 to -41\.2 mm.*LPS"):
        load_case(case_of(write_nifti(tmp_path / "ct.nii", CT, CT_AFFINE), position=at(index)), labels=None)


def test_a_position_in_a_picture_is_refused(tmp_path):
    with pytest.raises(InputError, match="is a picture"):
        load_case(case_of(folders.picture(tmp_path / "a.png"), position=(0, 0, 0)), labels=None)
