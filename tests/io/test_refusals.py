"""Damaged and oversized files of every format."""

import gzip
import json
import struct
import subprocess
import sys
import zlib

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.io import makers
from tests.io.makers import mask_values, read_mask
from uqmed.errors import InputError
from uqmed.io import Limits, Scan, read_image

VOLUME, AFFINE = makers.make_volume((20, 18, 3)), makers.make_affine()
NAMES = ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.dcm", "a.png", "a.jpg", "a.tif"]
HUGE = 30_000
READ_UNDER_CAP = """
import json, pathlib, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import uqmed.io.dicom.series, uqmed.io.itk, uqmed.io.tiff
results = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    start = time.process_time()
    try:
        uqmed.io.read_image(path)
    except uqmed.errors.InputError as error:
        results[path.name] = str(error), time.process_time() - start
print(json.dumps(results))
"""


def write_any(path):
    if path.suffix in (".png", ".jpg", ".tif"):
        Image.fromarray(VOLUME[..., 0].astype(np.uint8)).save(path)
        return path
    return (makers.write_multi_frame if path.suffix == ".dcm" else makers.write_itk)(path, VOLUME, AFFINE)


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def write_oversized(folder):
    for name, header in (("a.nii.gz", nibabel.Nifti1Header()), ("two.nii.gz", nibabel.Nifti2Header())):
        header.set_data_shape((HUGE,) * 3)
        (folder / name).write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    for name in ("a.nrrd", "a.mha"):
        replace_bytes(write_any(folder / name), b"20 18 3", b"30000 30000 3")
    makers.change_tags(write_any(folder / "a.dcm"), Rows=HUGE, Columns=HUGE)
    makers.change_tags(write_any(folder / "frames.dcm"), NumberOfFrames=2_000_000_000)
    makers.change_tags(makers.write_dicom_picture(folder / "x-ray.dcm", VOLUME[..., 0]), Rows=HUGE, Columns=HUGE)
    replace_bytes(write_any(folder / "a.jpg"), struct.pack(">BHH", 8, 20, 18), struct.pack(">BHH", 8, HUGE, HUGE))
    chunk = b"IHDR" + struct.pack(">IIB4x", HUGE, HUGE, 8)
    png = write_any(folder / "a.png")
    replace_bytes(png, png.read_bytes()[12:33], chunk + struct.pack(">I", zlib.crc32(chunk)))
    with tifffile.TiffFile(write_any(folder / "a.tif"), mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[tag].overwrite(HUGE)


@pytest.mark.slow
def test_oversized_headers_are_refused_within_a_second_under_a_memory_cap(tmp_path, monkeypatch):
    write_oversized(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # every thread reserves address space
    results = json.loads(subprocess.check_output([sys.executable, "-c", READ_UNDER_CAP, tmp_path]))
    assert set(results) == {path.name for path in tmp_path.iterdir()}
    for message, seconds in results.values():
        assert "--max_voxels" in message or "--max_pixels" in message
        assert seconds < 1


@pytest.mark.parametrize("name", NAMES)
def test_limits_are_adjustable(tmp_path, name):
    path = write_any(tmp_path / name)
    size = read_image(path).array.size
    assert read_image(path, Limits(max_voxels=size, max_pixels=size)).array.size == size
    with pytest.raises(InputError, match="raise --max_"):
        read_image(path, Limits(max_voxels=size - 1, max_pixels=size - 1))


def test_default_limits_lie_above_real_use():
    assert Limits().max_voxels >= 512 * 512 * 2000 and Limits().max_pixels >= 6700 * 4400


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.9])
def test_truncated_files_are_refused_by_name(tmp_path, name, share):
    path = write_any(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    for read in (read_image, mask_values, lambda path: read_mask(path, Scan(VOLUME[None], AFFINE), 256)):
        with pytest.raises(InputError, match=name):
            read(path)


@pytest.mark.parametrize("name", [*NAMES, "a.txt"])
def test_missing_and_foreign_files_are_refused_by_name(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} does not exist"):
        read_image(tmp_path / name)
    (tmp_path / name).write_text("no image " * 100)
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name)


@pytest.mark.parametrize("fault", [lambda *_: 1 + "", lambda *_: int("x"), lambda *_: np.ones(2) + np.ones(3)])
def test_a_fault_of_our_own_is_not_called_damage(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("uqmed.io.nifti.form_doubts", fault)
    with pytest.raises((TypeError, ValueError)) as raised:
        read_image(write_any(tmp_path / "a.nii"))
    assert not isinstance(raised.value, InputError)
