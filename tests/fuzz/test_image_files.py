"""Damaged images and masks are read, or refused with a clear error."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.dataelem import RawDataElement

from tests.fuzz.mutations import damaged_bytes, damaged_text, fuzz
from tests.io import makers
from tests.io.makers import box, masks_of
from uqmed.errors import InputError
from uqmed.io import Limits, Scan, find_images, open_labels, read_image
from uqmed.io.dicom_out import write_parametric_map, write_segmentation

pytestmark = pytest.mark.slow

VOLUME, AFFINE = makers.make_volume((8, 6, 2)), makers.make_affine()
LIMITS = Limits(max_voxels=10**6, max_pixels=10**6)
SEGMENTS = {f"Segment{n}_{key}": value for n in (0, 1) for key, value in {"ID": n, "Layer": n, "LabelValue": 1}.items()}
TAG_VALUES = (b"", b"0 ", b"-1", b"9 ", b"x ", b"nan ", b"1.5 ", b"1\\2 ", b"\0\0", b"\3\0", b"\1\0\1\0", b"\xff\xff")


def read_all(path, like=Scan(VOLUME[None], AFFINE)):  # noqa: B008
    def draw(*_):
        segments = open_labels(path, LIMITS).segments
        return makers.read_mask(path, like, ["a"] if any(segment.names for segment in segments) else 256, LIMITS)

    find_images(path.parent)
    for read in (read_image, lambda *_: open_labels(path, LIMITS).grid, draw):
        with suppress(InputError):
            read(path, LIMITS)


def write_file(path):
    if path.suffix in (".png", ".jpg", ".tif"):
        Image.fromarray(VOLUME[..., 0].astype(np.float32 if path.stem == "deep" else np.uint8)).save(path)
    elif path.name == "a.seg.nrrd":
        makers.write_itk(path, np.stack([VOLUME > 60, VOLUME < 9], -1).astype(np.uint8), AFFINE, fields=SEGMENTS)
    else:
        (makers.write_multi_frame if path.suffix == ".dcm" else makers.write_itk)(path, VOLUME, AFFINE)
    return path.read_bytes()


@pytest.mark.parametrize(
    "name", ["a.nii", "a.nii.gz", "a.nrrd", "a.seg.nrrd", "a.mha", "a.dcm", "a.png", "a.jpg", "a.tif", "deep.tif"]
)
def test_bytes(tmp_path, name):
    content = write_file(path := tmp_path / name)
    text = re.match(rb"[\n -~]*", content)[0]

    def attempt(rng):
        if len(text) > 99 and rng.random() < 0.7:
            path.write_bytes(damaged_text(rng, text.decode()) + content[len(text) :])
        elif rng.random() < 0.7:  # in place, which leaves the rest of a header where it was
            damaged = bytearray(content)
            for _ in range(rng.choice((1, 2, 8))):
                damaged[rng.randrange(len(content))] = rng.choice((0, 1, 127, 255, rng.randrange(256)))
            path.write_bytes(damaged)
        else:
            path.write_bytes(damaged_bytes(rng, content))
        read_all(path)

    fuzz(30, attempt)


@pytest.mark.parametrize("kind", ["slice", "jpeg", "frames", "picture", "seg", "rtstruct"])
def test_dicom_tags(tmp_path, kind):
    first, _ = makers.write_dicom_series(tmp_path / "scan", VOLUME, AFFINE, RescaleSlope=2, RescaleIntercept=1)
    scan, own = read_image(first), tmp_path / "own" / "a.dcm"
    path = {
        "slice": lambda: first,
        "jpeg": lambda: makers.compress(
            makers.write_dicom_picture(own, makers.make_volume((40, 40))), "JPEGLosslessProcess14_1"
        ),
        "frames": lambda: makers.write_multi_frame(own, VOLUME, AFFINE),
        "picture": lambda: makers.write_dicom_picture(own, VOLUME[..., 0], PhotometricInterpretation="MONOCHROME1"),
        "seg": lambda: write_segmentation(own, masks_of(scan.array > 60), ["a"], scan, "Mask"),
        "rtstruct": lambda: makers.write_rtstruct(own, {"a": [box((1, 1), (3, 3), 1)]}, AFFINE),
    }[kind]()
    content = path.read_bytes()

    def attempt(rng):
        path.write_bytes(content)
        dataset, places = pydicom.dcmread(path), []
        dataset.walk(lambda parent, element: places.append((parent, element)))
        parent, element = rng.choice(places)
        del parent[element.tag]
        if rng.random() < 0.8:
            value = b"" if element.VR == "SQ" else rng.choice(TAG_VALUES)
            parent._dict[element.tag] = RawDataElement(element.tag, element.VR, len(value), value, 0, False, True)
        with warnings.catch_warnings(action="ignore"), suppress(Exception):  # pydicom refuses to write some
            dataset.save_as(path)
        read_all(path, scan if kind == "seg" else Scan(scan.array, scan.affine))
        if kind == "slice":
            write_parametric_map(tmp_path / "map.dcm", scan.array, scan, "Map")

    fuzz(30, attempt)
