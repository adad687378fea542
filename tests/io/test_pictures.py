import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from uqmed.errors import InputError
from uqmed.io import read_image

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY])
# EXIF orientation -> what a viewer shows of the stored pixels
SHOWN = {
    1: lambda stored: stored,
    2: np.fliplr,
    3: lambda stored: np.rot90(stored, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda stored: np.rot90(stored, -1),
    7: lambda stored: np.rot90(stored, 2).T,
    8: np.rot90,
}


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
def test_grey_gives_one_channel_and_colour_three(tmp_path, name, mode):
    expected = GREY[None] if mode.startswith("L") else COLOUR
    image = Image.fromarray(GREY if mode.startswith("L") else np.moveaxis(COLOUR, 0, -1))
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name)
    scan = read_image(tmp_path / name)
    assert np.array_equal(scan.array, expected)
    assert scan.is_picture and scan.array.dtype == np.float32 and scan.array.flags.c_contiguous


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
@pytest.mark.parametrize("orientation", SHOWN)
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GREY).save(tmp_path / name, exif=exif, **({"quality": 100} if name == "a.jpg" else {}))
    assert np.allclose(read_image(tmp_path / name).array[0], SHOWN[orientation](GREY), atol=2)


@pytest.mark.parametrize("orientation", SHOWN)
def test_orientation_is_applied_to_wide_tiffs(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype(float), extratags=[(0x0112, "H", 1, orientation)])
    assert np.array_equal(read_image(tmp_path / "a.tif").array[0], SHOWN[orientation](GREY))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_tiff_number_type_keeps_its_values(tmp_path, dtype, compression, byteorder):
    limits = (-1.5, 2.5) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.linspace(*limits, 24).reshape(4, 6).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tiff", values, compression=compression, byteorder=byteorder)
    assert np.array_equal(read_image(tmp_path / "a.tiff").array[0], values.astype(np.float32))


@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.tif", {"compression": "tiff_lzw"})])
def test_sixteen_bits_are_kept(tmp_path, name, options):
    values = GREY.astype(np.uint16) * 251
    Image.fromarray(values).save(tmp_path / name, **options)
    assert np.array_equal(read_image(tmp_path / name).array[0], values)


def test_sixteen_bit_colour_is_kept_or_refused_but_never_cut(tmp_path):
    values = COLOUR.astype(np.uint16) * 251
    for name in ("a.tif", "a.png"):
        sitk.WriteImage(sitk.GetImageFromArray(np.moveaxis(values, 0, -1), isVector=True), tmp_path / name)
    assert np.array_equal(read_image(tmp_path / "a.tif").array, values)
    with pytest.raises(InputError, match="16-bit PNG with colour"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(("name", "cause"), [("a.tif", "2 pages"), ("a.png", "2 frames")])
def test_several_pages_are_refused(tmp_path, name, cause):
    Image.fromarray(GREY).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(GREY // 2)])
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path / name)


def test_content_decides_the_picture_format(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.JPG", format="PNG")
    assert np.array_equal(read_image(tmp_path / "a.JPG").array[0], GREY)
