import numpy as np
import pytest
from PIL import Image

from tests.io.makers import (
    make_affine,
    make_volume,
    mask_values,
    read_mask,
    reorient,
    write_dicom_series,
    write_itk,
    write_nifti,
)
from uqmed.errors import InputError
from uqmed.io import Scan, open_labels, read_masks
from uqmed.structures import Structures
from uqmed.structures.masks import whole

DISC = np.hypot(*np.ogrid[-14:18, -25:23]) < 9
PICTURE = Scan(np.zeros((1, *DISC.shape)), np.eye(4))
LABELS, AFFINE = (make_volume() % 3).astype(np.uint8), make_affine()
VOLUME = Scan(np.zeros((1, *LABELS.shape)), AFFINE)


def painted(background, foreground, dtype=np.uint8):
    return Image.fromarray(np.array([background, foreground], dtype)[DISC.astype(int)])


def with_palette(indices, *colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


SAME_MASK = {
    "ones.png": painted(0, 1),
    "white.png": painted(0, 255),
    "ones16.png": painted(0, 1, np.uint16),
    "white16.png": painted(0, 65535, np.uint16),
    "bit.png": Image.fromarray(DISC),
    "bit.tif": Image.fromarray(DISC),
    "float.tif": painted(0, 1, np.float32),
    "palette.png": with_palette(DISC, (0, 0, 0), (128, 0, 0)),
    "white_first_palette.png": with_palette(~DISC, (255, 255, 255), (0, 0, 0)),
    "red_first_palette.png": with_palette(~DISC, (255, 0, 0), (0, 0, 0)),
    "web_palette.png": painted((0, 0, 0), (255, 255, 255)).convert("P"),
    "red.png": painted((0, 0, 0), (255, 0, 0)),
    "opaque.png": painted((0, 0, 0, 255), (255, 255, 255, 255)),
    "overlay.png": painted((0, 0, 0, 0), (0, 255, 0, 128)),
    "alpha_on_white.png": painted((255, 255, 255, 0), (255, 255, 255, 255)),
    "alpha_on_black.png": painted((0, 0, 0, 0), (0, 0, 0, 255)),
    "grey.jpg": painted(0, 255),
    "colour.jpg": painted((0, 0, 0), (255, 255, 255)),
}
AMBIGUOUS = {
    "half.png": (painted(0, 128), "label value 128"),
    "one_two.png": (painted(1, 2), "label value 2,"),
    "one_white.png": (painted(1, 255), "label value 255"),
    "negative.tif": (painted(-1, 1, np.float32), "values -1, 1"),
    "soft.png": (painted(0, 255).resize((24, 16)).resize((48, 32)), r"label value 2, 3.* and \d+ more"),
    "probability.tif": (painted(0, 0.7, np.float32), r"fractions \(0, 0.7\)"),
    "red_on_white.png": (painted((255, 255, 255), (255, 0, 0)), "several colours"),
    "faint.jpg": (painted(0, 1), "JPEG with values other than black and white"),
    "three_levels.jpg": (painted(128, 255), "JPEG with values other than black and white"),
}


@pytest.mark.parametrize("name", SAME_MASK)
def test_every_encoding_gives_the_same_mask(tmp_path, name):
    SAME_MASK[name].save(tmp_path / name)
    mask = read_mask(tmp_path / name, PICTURE, 2)
    assert np.array_equal(mask, DISC)
    assert mask.dtype == np.uint8 and mask.flags.writeable


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_values_are_refused_by_name(tmp_path, name):
    image, cause = AMBIGUOUS[name]
    image.save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        read_mask(tmp_path / name, PICTURE, 2)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "L"), ("a.png", "P"), ("a.png", "RGBA"), ("a.jpg", "RGB")])
def test_empty_masks_are_ordinary(tmp_path, name, mode):
    Image.new(mode, DISC.shape[::-1]).save(tmp_path / name)
    assert not read_mask(tmp_path / name, PICTURE, 2).any()
    assert mask_values(tmp_path / name) == []


def test_palette_indices_are_classes(tmp_path):
    labels = DISC + np.roll(DISC, 5, axis=1).astype(int)
    with_palette(labels, (0, 0, 0), (128, 0, 0), (0, 128, 0)).save(tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "a.png", PICTURE, 3), labels)
    assert mask_values(tmp_path / "a.png") == [1, 2]


def test_white_names_no_class_among_several(tmp_path):
    painted(0, 255).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="label value 255, which is no structure: the model has 1, 2"):
        read_mask(tmp_path / "a.png", PICTURE, 3)


@pytest.mark.parametrize("value", [2, 257, 500])
def test_a_label_without_a_class_is_refused(tmp_path, value):
    path = write_nifti(tmp_path / "a.nii", (LABELS > 0) * np.int16(value), AFFINE)
    with pytest.raises(InputError, match=f"label value {value}, which is no structure: the model has 1[.]"):
        read_mask(path, VOLUME, 2)


def test_labels_in_a_dicom_series(tmp_path):
    write_dicom_series(tmp_path, LABELS, AFFINE)
    assert np.array_equal(read_mask(tmp_path, VOLUME, 3), LABELS)


def test_another_orientation_is_turned(tmp_path):
    path = write_itk(tmp_path / "a.mha", *reorient(LABELS, AFFINE, (2, 0, 1), (True, False, True)))
    assert np.array_equal(read_mask(path, VOLUME, 3), LABELS)


def test_origins_may_differ_by_rounding(tmp_path):
    path = write_nifti(tmp_path / "a.nii", LABELS, make_affine(origin=AFFINE[:3, 3] + 0.0003))
    assert np.array_equal(read_mask(path, VOLUME, 3), LABELS)


@pytest.mark.parametrize(
    ("labels", "affine", "cause"),
    [
        (LABELS[:-1], AFFINE, "size 6×6×5 and does not fit its image of 7×6×5"),
        (LABELS, make_affine(origin=AFFINE[:3, 3] + (0.3, 0, 0)), "0.3 mm apart"),
        (LABELS, make_affine(origin=AFFINE[:3, 3] + AFFINE[:3, 2]), "2 mm apart"),
        (LABELS, make_affine(spacing=(0.8, 1.1, 4)), "another origin, spacing or orientation"),
        (LABELS, make_affine(spacing=(-0.8, 1.1, 2)), "another origin, spacing or orientation"),
        (np.stack([LABELS, LABELS], -1), AFFINE, "2 channels"),
    ],
)
def test_a_mask_of_another_size_or_place_is_refused(tmp_path, labels, affine, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(write_nifti(tmp_path / "a.nii", labels, affine), VOLUME, 3)


def test_a_transposed_picture_is_refused(tmp_path):
    Image.fromarray(DISC.T).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="size 48×32"):
        read_mask(tmp_path / "a.png", PICTURE, 2)


def test_slicer_segmentation_may_cover_part_of_the_grid(tmp_path):
    cropped = make_affine(origin=(AFFINE @ (2, 1, 3, 1))[:3])
    expected = np.zeros_like(LABELS)
    expected[2:5, 1:4, 3:] = LABELS[2:5, 1:4, 3:]
    path = write_itk(tmp_path / "a.seg.nrrd", expected[2:5, 1:4, 3:], cropped)
    assert np.array_equal(read_mask(path, VOLUME, 3), expected)
    with pytest.raises(InputError, match="Check that the two belong together"):
        read_mask(write_itk(tmp_path / "b.seg.nrrd", LABELS, cropped), VOLUME, 3)


def test_slicer_layers_keep_their_overlap(tmp_path):
    fields = {f"Segment{n}_{key}": value for n in (0, 1) for key, value in [("ID", n), ("Layer", n), ("LabelValue", 1)]}
    layers = np.stack([LABELS > 0, LABELS == 2]).astype(np.uint8)
    path = write_itk(tmp_path / "a.seg.nrrd", np.moveaxis(layers, 0, -1), AFFINE, compress=True, fields=fields)
    drawn = read_masks(open_labels(path), VOLUME, Structures.numbered(2))
    assert np.array_equal([mask.within(whole(LABELS.shape)) for mask in drawn.masks], layers) and not drawn.doubts
