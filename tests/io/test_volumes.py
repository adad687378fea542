"""NIfTI, NRRD and MetaImage."""

import gzip
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.io.makers import make_affine, make_volume, write_itk, write_nifti
from uqmed.errors import InputError
from uqmed.io import read_image

VOLUME, AFFINE = make_volume(), make_affine()


def saved(tmp_path, image):
    image.to_filename(tmp_path / "scan.nii")
    return tmp_path / "scan.nii"


def patch_header(path, **fields):
    content = path.read_bytes()
    header = nibabel.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def write_nrrd_text(path, *fields):
    lines = ["NRRD0004", "type: short", "endian: little", "encoding: raw", *fields, "", ""]
    path.write_bytes("\n".join(lines).encode() + VOLUME.tobytes(order="F"))
    return path


def test_shear_is_kept(tmp_path):
    sheared = AFFINE.copy()
    sheared[0, 2] += 0.5
    assert np.allclose(read_image(write_nifti(tmp_path / "a.nii", VOLUME, sheared)).affine, sheared, atol=1e-5)


@pytest.mark.parametrize("fields", [{"qform_code": 1, "qoffset_x": 50}, {"pixdim": [1, 5, 5, 5, 1, 1, 1, 1]}])
def test_sform_wins_with_a_doubt(tmp_path, caplog, fields):
    path = patch_header(write_nifti(tmp_path / "a.nii", VOLUME, AFFINE), **fields)
    assert np.allclose(read_image(path).affine, AFFINE, atol=1e-5)
    assert "the sform was used" in read_image(path).doubts[0] and "the sform was used" in caplog.text


@pytest.mark.parametrize("sform_code", [0, 1])
def test_consistent_forms_give_no_warning(tmp_path, caplog, sform_code):
    path = patch_header(write_nifti(tmp_path / "a.nii", VOLUME, AFFINE), sform_code=sform_code, qform_code=1)
    assert np.allclose(read_image(path).affine, AFFINE, atol=1e-4)
    assert not caplog.text


@pytest.mark.parametrize(("unit", "factor"), [("meter", 1000), ("micron", 0.001), ("unknown", 1)])
def test_units_become_millimetres(tmp_path, unit, factor):
    image = nibabel.Nifti1Image(VOLUME, AFFINE)
    image.header.set_xyzt_units(unit, "sec")
    assert np.allclose(read_image(saved(tmp_path, image)).affine[:3], AFFINE[:3] * factor)


def test_scale_factors_are_applied(tmp_path):
    path = patch_header(write_nifti(tmp_path / "a.nii", VOLUME, AFFINE), scl_slope=0.5, scl_inter=-3)
    assert np.array_equal(read_image(path).array[0], VOLUME * 0.5 - 3)


def test_big_endian_nifti(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, AFFINE, nibabel.Nifti1Header(endianness=">"))
    assert np.array_equal(read_image(saved(tmp_path, image)).array[0], VOLUME)


def test_content_decides_whether_nifti_is_compressed(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VOLUME, AFFINE).rename(tmp_path / "A.NII.GZ")
    assert np.array_equal(read_image(path).array[0], VOLUME)


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
def test_two_axes_give_one_slice(tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(VOLUME[..., 0].T), tmp_path / name)
    scan = read_image(tmp_path / name)
    assert np.array_equal(scan.array, VOLUME[None, :, :, :1])
    assert np.allclose(scan.affine, np.diag([-1, -1, 1, 1]))


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("as_vector", [True, False])
def test_a_fourth_axis_gives_channels(tmp_path, name, as_vector):
    images = [sitk.ReadImage(write_itk(tmp_path / "b.mha", VOLUME + offset, AFFINE)) for offset in (0, 1)]
    sitk.WriteImage(sitk.Compose(images) if as_vector else sitk.JoinSeries(images), tmp_path / name)
    scan = read_image(tmp_path / name)
    assert np.array_equal(scan.array, [VOLUME, VOLUME + 1])
    assert np.allclose(scan.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize(("space", "sign"), [("LPS", -1), ("left-posterior-superior", -1), ("RAS", 1)])
def test_nrrd_space_is_honoured(tmp_path, space, sign):
    path = write_nrrd_text(
        tmp_path / "a.nrrd",
        *("dimension: 3", f"space: {space}", "sizes: 7 6 5", "space origin: (10,20,30)"),
        "space directions: (0.8660254,0.5,0) (-1,1.7320508,0) (0,0,3)",  # turned by 30°
    )
    scan = read_image(path)
    assert np.array_equal(scan.array[0], VOLUME)
    assert np.allclose(scan.affine @ (2, 1, 1, 1), (sign * 10.7320508, sign * 22.7320508, 33, 1))


def test_nrrd_units_become_millimetres(tmp_path):
    path = write_nrrd_text(
        tmp_path / "a.nrrd",
        *("dimension: 3", "space: RAS", "sizes: 7 6 5", "space origin: (1,2,3)", 'space units: "cm" "cm" "cm"'),
        "space directions: (1,0,0) (0,1,0) (0,0,1)",
    )
    assert np.allclose(read_image(path).affine @ (1, 0, 0, 1), (20, 20, 30, 1))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize(("write", "name"), [(write_nifti, "a.nii"), (write_itk, "a.nrrd")])
def test_values_that_are_no_numbers_are_refused(tmp_path, write, name, value):
    array = VOLUME.astype(float)
    array[1, 2, 3] = value
    with pytest.raises(InputError, match="1 NaN or infinite"):
        read_image(write(tmp_path / name, array, AFFINE))


@pytest.mark.parametrize("row", [[0, 0, 0, 0], [np.nan, 0, 0, 0]])
def test_singular_affine_is_refused(tmp_path, row):
    with pytest.raises(InputError, match="singular"):
        read_image(patch_header(write_nifti(tmp_path / "a.nii", VOLUME, AFFINE), srow_x=row))


@pytest.mark.parametrize(
    ("array", "cause"), [(np.zeros((2,) * 5, np.uint8), "axes 2×2×2×2×2"), (np.zeros((2,) * 3, complex), "complex")]
)
def test_what_is_no_image_is_refused(tmp_path, array, cause):
    with pytest.raises(InputError, match=cause):
        read_image(write_nifti(tmp_path / "a.nii", array, AFFINE))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_damaged_compressed_voxels_are_refused(tmp_path, name):
    path = write_itk(tmp_path / name, make_volume((30, 30, 4)), AFFINE, compress=True)
    content = path.read_bytes()
    for offset in range(len(content) // 2, len(content) - 20, 211):
        path.write_bytes(content[:offset] + bytes(8) + content[offset + 8 :])
        with pytest.raises(InputError, match="damaged"):
            read_image(path)


def test_a_missing_data_file_is_named(tmp_path):
    path = write_itk(tmp_path / "a.mhd", VOLUME, AFFINE)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=r"a\.raw does not exist"):
        read_image(path)


def test_text_under_a_nifti_name_is_refused(tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(b"<html>" * 200))
    with pytest.raises(InputError, match="no NIfTI header"):
        read_image(tmp_path / "a.nii.gz")


def test_nifti_and_pictures_need_no_heavy_library(tmp_path):
    write_nifti(tmp_path / "a.nii.gz", VOLUME, AFFINE)
    code = """
import numpy, pathlib, sys
sys.modules.update(dict.fromkeys(["torch", "monai", "SimpleITK", "pydicom", "highdicom"]))
from uqmed.io import *
from uqmed.structures import Structures
folder = pathlib.Path(sys.argv[1])
scan = read_image(find_images(folder).sources[0])
for like in (scan, Scan(scan.array[..., 0], numpy.eye(4))):
    read_masks(open_labels(write_map(folder / "mask", like.array > 9, like)), like, Structures.numbered(1))
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path], check=False).returncode == 0


def test_a_spacing_of_zero_is_not_made_up(tmp_path):
    fields = {"sform_code": 0, "qform_code": 1, "pixdim": [1, 1, 1, 0, 1, 1, 1, 1]}
    with pytest.raises(InputError, match="singular"):
        read_image(patch_header(write_nifti(tmp_path / "a.nii", VOLUME, AFFINE), **fields))


def test_a_nrrd_field_that_would_crash_itk_is_refused(tmp_path):
    with pytest.raises(InputError, match="damaged"):
        read_image(write_nrrd_text(tmp_path / "a.nrrd", "dimension: 3", "sizes: 7 6 5", "kinds: " + "9" * 5000))
    assert read_image(write_nrrd_text(tmp_path / "b.nrrd", "dimension: 3", "sizes: 7 6 5", "note:=" + "9" * 5000))
