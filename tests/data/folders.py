"""Small data folders. Every image differs from the others unless it is given the same seed."""

import zlib

import numpy as np
from PIL import Image
from pydicom import dcmread

from tests.io.makers import make_affine, make_volume, write_dicom_series, write_nifti
from uqmed.structures import Structures
from uqmed.structures.masks import whole

ONE = Structures.numbered(1)
AFFINE = make_affine()
CT_AFFINE = make_affine((-0.7, -0.7, 2.5), (0, 0, 0), (60, 50, -100))  # axial, as scanners store it


def volume(path, seed=None):
    return write_nifti(path, make_volume(seed=_seed(path, seed)), AFFINE)


def mask(path, value=1):
    return write_nifti(path, ((make_volume() > 60) * value).astype(np.uint16), AFFINE)


def picture(path, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_volume((4, 6), _seed(path, seed)).astype(np.uint8)).save(path)
    return path


def picture_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.eye(4, 6, dtype=np.uint8) * 255).save(path)
    return path


def series(folder, **tags):
    return write_dicom_series(folder, make_volume(seed=_seed(folder, None)), AFFINE, **tags)


def by_rater(loaded):
    """Each rater's mask of the first structure, as (rater, ...)."""
    annotation = loaded.annotation
    return np.stack([masks[0].within(whole(annotation.shape)) for masks in annotation.raters or [annotation.masks]])


def table(folder, text, encoding="utf-8"):
    (folder / "dataset.csv").write_bytes(text.encode(encoding))
    return folder


def box(k, low, high, inclusion="TRUE"):
    """A square contour on slice ``k``, which encloses the columns and rows between ``low`` and ``high``."""
    side = range(low, high)
    points = [(i, low) for i in side] + [(high, j) for j in side]
    return k, points + [(low + high - i, low + high - j) for i, j in points], inclusion


def lidc_series(folder, readers, *, xml=None, renewed_uids=False, **tags):
    """A CT of 150×140×6 and its XML. ``readers`` holds for each reader the nodules, each a list of contours."""
    files = write_dicom_series(folder, make_volume((150, 140, 6)), CT_AFFINE, modality="CT", **tags)
    headers = [dcmread(file) for file in files]

    def roi(k, points, inclusion):
        uid = "1.2.3" if renewed_uids or k >= len(headers) else headers[k].SOPInstanceUID
        edges = "".join(f"<edgeMap><xCoord>{i}</xCoord><yCoord>{j}</yCoord></edgeMap>" for i, j in points)
        place = f"<imageZposition>{-100 + 2.5 * k} </imageZposition><imageSOP_UID>{uid}</imageSOP_UID>"
        return f"<roi>{place}<inclusion>{inclusion}</inclusion>{edges}</roi>"

    def session(nodules):
        outlines = ("".join(roi(*contour) for contour in nodule) for nodule in nodules)
        return "".join(f"<unblindedReadNodule>{outline}</unblindedReadNodule>" for outline in outlines)

    xml = xml or folder / "069.xml"
    xml.parent.mkdir(parents=True, exist_ok=True)
    xml.write_text(
        '<?xml version="1.0"?><LidcReadMessage xmlns="http://www.nih.gov"><ResponseHeader>'
        f"<SeriesInstanceUid>{headers[0].SeriesInstanceUID}</SeriesInstanceUid></ResponseHeader>"
        + "".join(f"<readingSession>{session(nodules)}</readingSession>" for nodules in readers)
        + "</LidcReadMessage>"
    )
    return xml


def _seed(path, seed):
    return zlib.crc32(str(path.parts[-4:]).encode()) if seed is None else seed
