"""Test files in every format. Arrays are (i, j, k) and affines map to RAS millimetres, as in ``Scan``."""

from itertools import zip_longest

import gdcm
import highdicom
import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds
from scipy.spatial.transform import Rotation

from uqmed.io import Limits, open_labels, read_masks
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import label_map

FLIP_XY = np.diag([-1.0, -1.0, 1.0, 1.0])  # between RAS and LPS
PATIENT = {"PatientName": "Secret^Sabine", "PatientID": "SECRET-4711", "PatientBirthDate": "19570304"}
STORAGE = {"MR": uid.MRImageStorage, "CT": uid.CTImageStorage}


def make_affine(spacing=(0.8, 1.1, 2.0), degrees=(10, -20, 30), origin=(-31.5, 12.25, 40.0)):
    """An oblique grid by default. A negative spacing flips its axis."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = origin
    return affine


def make_volume(shape=(7, 6, 5), seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(np.int16)


def read_mask(source, like, classes, limits=Limits()):
    """A label file as one map. ``classes`` is their number, with the background, or the structures' names."""
    wanted = (
        Structures.numbered(classes - 1) if isinstance(classes, int) else Structures.numbered(len(classes), classes)
    )
    return label_map(read_masks(open_labels(source, limits), like, wanted).masks, wanted.values, like.shape)


def mask_values(source, limits=Limits()):
    return [segment.value for segment in open_labels(source, limits).segments]


def masks_of(channels):
    return [Mask.of(channel) for channel in channels]


def reorient(array, affine, order, flips):
    """The same voxels at the same places, stored with the axes permuted and then flipped."""
    array, affine = array.transpose(order), affine[:, [*order, 3]].copy()
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        affine[:, 3] += affine[:, axis] * (array.shape[axis] - 1)
        affine[:, axis] *= -1
    return array, affine


def write_nifti(path, array, affine, kind=nibabel.Nifti1Image):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind(array, affine, dtype=array.dtype).to_filename(path)
    return path


def write_itk(path, array, affine, compress=False, fields=None):
    """NRRD or MetaImage, by the path's ending. A fourth axis becomes the components of a vector image."""
    image = sitk.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    lps = FLIP_XY @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    for key, value in (fields or {}).items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path), compress)
    return path


def write_dicom_series(folder, array, affine, *, name="{:03d}.dcm", modality="MR", syntax=None, **tags):
    """One file a slice, of an integer array. Returns the files in the order of k.

    ``tags`` are DICOM keywords; None removes one, and a function of k gives each slice its own value.
    """
    shared = _series_tags(modality) | _plane_tags(affine)
    paths = []
    for k in range(array.shape[2]):
        own = {"InstanceNumber": k + 1, "ImagePositionPatient": _position(affine, k)}
        own |= {keyword: value(k) if callable(value) else value for keyword, value in tags.items()}
        dataset = _image(STORAGE[modality], array[:, :, k].T, shared | own)
        if syntax == uid.RLELossless:
            dataset.compress(syntax)
        elif syntax:
            dataset.file_meta.TransferSyntaxUID = syntax
        paths.append(save(dataset, folder / name.format(k)))
    return paths


def write_multi_frame(path, array, affine, *, order=None, slopes=None, **tags):
    """An enhanced MR file with its geometry in functional groups only, and its frames stored in ``order``."""
    order = list(range(array.shape[2]) if order is None else order)
    plane = _plane_tags(affine)
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=plane.pop("ImageOrientationPatient"))],
        PixelMeasuresSequence=[item(**plane)],
    )
    per_frame = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=_position(affine, k))],
            PixelValueTransformationSequence=[
                item(RescaleSlope=slopes[k] if slopes else 1, RescaleIntercept=0, RescaleType="US")
            ],
        )
        for k in order
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    dataset = _image(uid.EnhancedMRImageStorage, array.T[order], _series_tags("MR") | groups | tags)
    dataset.NumberOfFrames = len(order)
    return save(dataset, path)


def write_dicom_picture(path, picture, **tags):
    """A radiograph or photograph of (row, column) or (row, column, 3), without a position."""
    own = _series_tags("DX") | tags
    return save(_image(uid.SecondaryCaptureImageStorage, picture, own, colour=picture.ndim == 3), path)


def write_rtstruct(path, structures, affine, frame_of_reference=None):
    """``structures`` holds for each a list of closed contours, as points (i, j, k). A dict names them too."""
    names = [*structures] if isinstance(structures, dict) else []
    structures = structures.values() if names else structures
    frame_of_reference = frame_of_reference or uid.generate_uid()
    rois = []
    for number, contours in enumerate(structures, start=1):
        outlines = [nibabel.affines.apply_affine(FLIP_XY @ affine, contour) for contour in contours]
        sequence = [
            item(
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(outline),
                ContourData=_decimals(outline.ravel()),
            )
            for outline in outlines
        ]
        rois.append(item(ReferencedROINumber=number, ContourSequence=sequence))
    dataset = make_instance(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=frame_of_reference)],
        StructureSetROISequence=[item(ROINumber=n, ROIName=name) for n, name in enumerate(names, start=1)] or None,
        ROIContourSequence=rois,
        SpecificCharacterSet="ISO_IR 192",
        **PATIENT,
    )
    return save(dataset, path)


def box(low, high, k):
    return [(low[0], low[1], k), (high[0], low[1], k), (high[0], high[1], k), (low[0], high[1], k)]


def write_seg(path, scan, pixels, kind="BINARY", names=("a", "b"), codes=()):
    """As other programs do it: without the empty frames. ``pixels`` is (slice, row, column[, segment])."""
    tissue = Code("85756007", "SCT", "Tissue")
    segments = [
        highdicom.seg.SegmentDescription(number, name, tissue, code or tissue, "MANUAL")
        for number, name, code in zip_longest(range(1, len(names) + 1), names, codes)
    ]
    sources = [dcmread(file) for file in scan.dicom.files]
    identity = (uid.generate_uid(), 1, uid.generate_uid(), 1, "a", "b", "c", "d")
    dataset = highdicom.seg.Segmentation(sources, pixels, kind, segments, *identity)
    dataset.SpecificCharacterSet = "ISO_IR 192"
    return save(dataset, path)


def compress(path, syntax):
    """Compress a DICOM file in place; ``syntax`` is one of GDCM's names, such as ``JPEGLosslessProcess14_1``."""
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.Writer()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    # GDCM's image writer would rewrite the geometry, so only the pixels are exchanged.
    reader.GetFile().GetDataSet().Replace(change.GetOutput().GetDataElement())
    reader.GetFile().GetHeader().SetDataSetTransferSyntax(change.GetOutput().GetTransferSyntax())
    writer.SetFile(reader.GetFile())
    writer.SetFileName(str(path))
    assert writer.Write()
    return path


def change_tags(path, **tags):
    dataset = dcmread(path)
    dataset.update(tags)
    dataset.save_as(path)
    return path


def item(**tags):
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def make_instance(sop_class, **tags):
    dataset = item(**{"SOPClassUID": sop_class, "SOPInstanceUID": uid.generate_uid()} | tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _image(sop_class, pixels, tags, colour=False):
    dataset = make_instance(sop_class, **tags)
    pixels = np.ascontiguousarray(pixels if pixels.dtype in (np.uint8, np.uint16) else pixels.astype(np.int16))
    interpretation = "RGB" if colour else tags.get("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(pixels, interpretation, 8 * pixels.itemsize, generate_instance_uid=False)
    return dataset


def _series_tags(modality):
    return PATIENT | {
        "PatientSex": "F",
        "Modality": modality,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "StudyID": "7",
        "StudyDate": "20200102",
        "StudyTime": "101112",
        "SeriesNumber": 3,
        "AccessionNumber": "",
    }


def _plane_tags(affine):
    axes = (FLIP_XY @ affine)[:3, :3]
    spacing = np.linalg.norm(axes, axis=0)
    return {
        "ImageOrientationPatient": _decimals((axes / spacing)[:, :2].T.ravel()),
        "PixelSpacing": _decimals(spacing[1::-1]),
        "SliceThickness": _decimals(spacing)[2],
    }


def _position(affine, k):
    return _decimals((FLIP_XY @ affine @ (0, 0, k, 1))[:3])


def _decimals(values):
    return [format_number_as_ds(round(float(value), 8)) for value in values]
