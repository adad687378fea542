"""The kinds of image that programs hold: each as a ``Scan``, with the way back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor, to_affine_nd

from uqmed.errors import InputError
from uqmed.io.doubts import NO_ORIENTATION
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.nifti import millimetres_per_unit
from uqmed.io.nifti_forms import form_doubts, has_placeholder_spacing
from uqmed.io.scan import Note, Scan

# Turns a (channel, ...) map on the scan's grid, or a finer one over it, into the kind of image that came in.
Back = Callable[[np.ndarray], Any]
_FORM_FIELDS = (
    *("sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def as_scan(image: Any, channels: int, affine: np.ndarray | None, *, swap_pictures: bool) -> tuple[Scan, Back]:
    """``channels`` tells an array's channel axis from its others. MONAI holds pictures with their axes swapped."""
    library = type(image).__module__.split(".")[0]
    if isinstance(image, np.ndarray):
        return _from_array(image, channels, np.eye(4) if affine is None else np.asarray(affine, float))
    if affine is not None:
        raise InputError(f"A {type(image).__name__} brings its own geometry. Pass affine only with a NumPy array.")
    if isinstance(image, MetaTensor):
        return _from_meta_tensor(image, channels, swap_pictures)
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return _from_nibabel(image)
    if library == "SimpleITK":
        return _from_simpleitk(image)
    if library == "itk":
        return _from_itk(image)
    raise InputError(
        "Expected a path, a NumPy array, a MetaTensor, or a SimpleITK, nibabel or itk image, "
        f"got a {type(image).__name__}."
    )


def _from_array(array: np.ndarray, channels: int, affine: np.ndarray) -> tuple[Scan, Back]:
    if array.ndim == 2 or (array.ndim == 3 and channels == 1 and len(array) > 1):
        return Scan(array[None], affine), channels_last
    if array.ndim in (3, 4) and len(array) == channels:
        return Scan(array, affine), lambda maps: maps
    if array.ndim in (3, 4) and array.shape[-1] == channels:
        return Scan(np.moveaxis(array, -1, 0), affine), channels_last
    raise InputError(
        f"An array of shape {array.shape} is no image of {channels} channels. Pass one picture or one volume, "
        "with its channels first or last."
    )


def _refinement(scan: Scan, maps: np.ndarray) -> np.ndarray:
    """From the maps' voxels to the scan's. Only super-resolution gives other than the identity."""
    steps = np.append(np.divide(scan.shape, maps.shape[1:]), 1)[:3]
    return nibabel.affines.from_matvec(np.diag(steps), (steps - 1) / 2)


def channels_last(maps: np.ndarray) -> np.ndarray:
    return maps[0] if len(maps) == 1 else np.moveaxis(maps, 0, -1)


def _from_meta_tensor(image: MetaTensor, channels: int, swap_pictures: bool) -> tuple[Scan, Back]:
    affine = np.eye(4) if image.affine.shape != (4, 4) else image.affine.cpu().numpy()
    if image.meta.get("space") == "LPS":
        affine = LPS_TO_RAS @ affine
    scan, back = _from_array(image.as_tensor().detach().cpu().float().numpy(), channels, affine)
    axes = (0, 2, 1) if scan.is_picture and swap_pictures else range(scan.array.ndim)

    def as_meta_tensor(maps: np.ndarray) -> MetaTensor:
        values = torch.from_numpy(np.ascontiguousarray(back(maps := maps.transpose(*axes)))).to(image.device)
        finer = torch.from_numpy(to_affine_nd(len(image.affine) - 1, _refinement(scan, maps))).to(image.affine)
        return MetaTensor(values, affine=image.affine @ finer, meta={"space": image.meta.get("space", "RAS")})

    return Scan(scan.array.transpose(*axes), affine, doubts=_carried_doubts(image.meta)), as_meta_tensor


def _carried_doubts(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """MONAI and SimpleITK keep the header of a NIfTI file with its image."""
    if not all(name in fields for name in (*_FORM_FIELDS, "dim", "pixdim")):
        return ()
    header: Any = nibabel.Nifti2Header()
    for name in (*_FORM_FIELDS, "dim", "pixdim"):
        header[name] = np.asarray(fields[name], float).reshape(header[name].shape)
    header.quaternion_threshold = nibabel.Nifti1Header.quaternion_threshold  # the numbers may be rounded
    found = []
    # SimpleITK forgets the qform's handedness, so either one may clear it.
    for sense in [np.sign(header["pixdim"][0])] if header["pixdim"][0] else [1, -1]:
        header["pixdim"][0] = sense
        found.append(form_doubts(header, (*header.get_data_shape(), 1, 1)[:3]))
    return tuple(doubt for doubt in min(found, key=len) if not isinstance(doubt, Note))  # both take pixdim's spacing


def _from_nibabel(image: Any) -> tuple[Scan, Back]:
    array = np.asarray(image.dataobj)
    array = np.moveaxis(array.reshape(*(*array.shape, 1)[:3], -1), -1, 0)

    header = image.header
    own = header.get_best_affine() if image.affine is None else image.affine
    scan, is_nifti = Scan(array, own), isinstance(header, nibabel.Nifti1Header)
    if is_nifti:
        affine = np.diag([*[millimetres_per_unit(header)] * 3, 1]) @ own
        if has_placeholder_spacing(header):
            affine[:3, :3] *= np.abs(header["pixdim"][1:4])
        scan = Scan(array, affine, doubts=form_doubts(header, scan.shape))
    elif isinstance(header, nibabel.AnalyzeHeader):
        scan = replace(scan, doubts=(NO_ORIENTATION,))

    def as_nifti(maps: np.ndarray) -> nibabel.Nifti1Image:
        values, finer = channels_last(maps), _refinement(scan, maps)
        result = nibabel.Nifti1Image(values[:, :, 0] if image.ndim == 2 else values, own @ finer)
        if is_nifti:  # so that any viewer places the map as it does the image
            for name in (*_FORM_FIELDS, "xyzt_units"):
                result.header[name] = header[name]
            if maps.shape[1:] != scan.shape:
                result.header.set_sform(header.get_sform() @ finer, int(header["sform_code"]))
                result.header.set_qform(header.get_qform() @ finer, int(header["qform_code"]))
            result.header["pixdim"][:4] = header["pixdim"][:4] * [1, *finer.diagonal()[:3]]
        return result

    return scan, as_nifti


def _from_simpleitk(image: Any) -> tuple[Scan, Back]:
    import SimpleITK as sitk

    def as_image(maps: np.ndarray) -> Any:
        result = sitk.GetImageFromArray(_to_itk_order(maps), isVector=len(maps) > 1)
        return _placed(result, _refinement(scan, maps), *geometry, image.GetDirection())

    geometry = (image.GetOrigin(), image.GetSpacing(), image.GetDirection())
    scan = _from_itk_order(sitk.GetArrayFromImage(image), *geometry)
    fields = {key: image.GetMetaData(key).split() for key in _FORM_FIELDS if image.HasMetaDataKey(key)}
    for name in ("dim", "pixdim"):
        if image.HasMetaDataKey(f"{name}[7]"):
            fields[name] = [image.GetMetaData(f"{name}[{index}]") for index in range(8)]
    return replace(scan, doubts=_carried_doubts(fields)), as_image


def _from_itk(image: Any) -> tuple[Scan, Back]:
    import itk

    def as_image(maps: np.ndarray) -> Any:
        kind = itk.VectorImage if len(maps) > 1 else itk.Image
        pixel = itk.UC if maps.dtype == np.uint8 else itk.F
        values = np.ascontiguousarray(_to_itk_order(maps))
        result = itk.image_from_array(values, is_vector=len(maps) > 1, ttype=kind[pixel, maps.ndim - 1])
        return _placed(result, _refinement(scan, maps), *geometry, image.GetDirection())

    # A cropped image's first voxel need not have the index zero.
    origin = image.TransformIndexToPhysicalPoint(image.GetBufferedRegion().GetIndex())
    geometry = (tuple(origin), tuple(image.GetSpacing()), itk.array_from_matrix(image.GetDirection()))
    scan = _from_itk_order(itk.array_from_image(image), *geometry)
    return scan, as_image


def _placed(image: Any, finer: np.ndarray, origin: Any, spacing: Any, axes: Any, direction: Any) -> Any:
    """``axes`` are the numbers of the library's own ``direction``. A picture is refined alike on both its axes."""
    dims = len(origin)
    image.SetOrigin((origin + np.reshape(axes, (dims, dims)) @ (spacing * finer[:dims, 3])).tolist())
    image.SetSpacing((spacing * finer.diagonal()[:dims]).tolist())
    image.SetDirection(direction)
    return image


def _from_itk_order(array: np.ndarray, origin: Any, spacing: Any, direction: Any) -> Scan:
    """From (k, j, i) or (row, column), with any channels last, in LPS."""
    dims = len(origin)
    if dims not in (2, 3):
        raise InputError(f"Expected an image of 2 or 3 dimensions, got {dims}. Give modalities as a vector image.")
    array = array.reshape(*array.shape[:dims], -1)
    if dims == 2:
        return Scan(np.moveaxis(array, -1, 0), np.eye(4))
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.reshape(direction, (3, 3)) * spacing, origin
    return Scan(array.T, LPS_TO_RAS @ affine)


def _to_itk_order(maps: np.ndarray) -> np.ndarray:
    return channels_last(maps if maps.ndim == 3 else maps.transpose(0, 3, 2, 1))
