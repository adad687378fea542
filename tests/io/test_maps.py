import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.io.makers import make_affine, make_volume, read_mask
from uqmed.files import WriteError
from uqmed.io import Scan, read_image, write_map

VOLUME = Scan(make_volume()[None] / np.float32(7), make_affine())
SLICE = Scan(VOLUME.array[..., :1], VOLUME.affine)
PICTURE = Scan(VOLUME.array[..., 0], np.eye(4))


@pytest.mark.parametrize(("like", "name"), [(VOLUME, "a.1.nii.gz"), (SLICE, "a.1.nii.gz"), (PICTURE, "a.1.tiff")])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_continuous_maps_come_back_unchanged(tmp_path, like, name, channels, dtype):
    array = np.concatenate([like.array - channel for channel in range(channels)]).astype(dtype)
    path = write_map(tmp_path / "a.1", array, like)
    assert path == tmp_path / name
    assert np.array_equal(read_image(path).array, array)


@pytest.mark.parametrize("like", [VOLUME, PICTURE])
@pytest.mark.parametrize(("dtype", "classes"), [(bool, 2), (bool, 3), (np.int64, 3), (np.uint8, 256)])
def test_label_maps_come_back_unchanged(tmp_path, like, dtype, classes):
    for value in range(1, classes, 9):
        labels = ((like.array > 8) * value).astype(dtype)
        assert np.array_equal(read_mask(write_map(tmp_path / "a", labels, like), like, classes), labels[0])


def test_masks_of_several_classes_are_channels(tmp_path):
    masks = np.concatenate([PICTURE.array > 4, PICTURE.array > 8, PICTURE.array > 12])
    assert np.array_equal(read_image(write_map(tmp_path / "a", masks, PICTURE)).array, masks)


def test_a_png_mask_holds_labels_and_is_bright_in_a_viewer(tmp_path):
    mask = PICTURE.array > 8
    with Image.open(write_map(tmp_path / "a", mask, PICTURE)) as image:
        assert np.array_equal(image, mask[0])
        assert np.array_equal(np.asarray(image.convert("L")) > 127, mask[0])


def test_nifti_header_is_complete_and_one_slice_keeps_its_axes(tmp_path):
    image = nibabel.load(write_map(tmp_path / "a", SLICE.array, SLICE))
    assert image.shape == (7, 6, 1)
    assert image.header.get_xyzt_units()[0] == "mm"
    for affine, code in (image.get_sform(coded=True), image.get_qform(coded=True)):
        assert code == 1 and np.allclose(affine, SLICE.affine, atol=1e-4)


def test_a_sheared_grid_gets_no_qform(tmp_path):
    sheared = VOLUME.affine.copy()
    sheared[0, 2] += 0.5
    image = nibabel.load(write_map(tmp_path / "a", VOLUME.array, Scan(VOLUME.array, sheared)))
    assert image.header["qform_code"] == 0 and np.allclose(image.affine, sheared, atol=1e-5)


def test_a_map_of_another_shape_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Expected a map of shape"):
        write_map(tmp_path / "a", VOLUME.array[0], VOLUME)


@pytest.mark.parametrize(("like", "dtype"), [(VOLUME, float), (PICTURE, float), (PICTURE, np.uint8)])
def test_a_full_disk_leaves_no_half_file(tmp_path, full_disk, like, dtype):
    with pytest.raises(WriteError, match="Cannot write"), full_disk():
        write_map(tmp_path / "a", like.array.astype(dtype), like)
    assert not list(tmp_path.iterdir())


def test_a_compressed_map_holds_no_time_or_name(tmp_path):
    assert write_map(tmp_path / "a", VOLUME.array, VOLUME).read_bytes()[3:8] == bytes(5)
