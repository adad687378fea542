"""Whether a NIfTI header's sform, qform and pixdim tell one story."""

import nibabel
import numpy as np

from uqmed.io.doubts import NO_ORIENTATION
from uqmed.io.grids import corners
from uqmed.io.scan import Note

_FIRST_TEMPLATE_CODE = 3  # Talairach, MNI and other templates, which lie elsewhere than the scanner by design
_TURNED = np.cos(np.pi / 4)  # from here on an axis points another anatomical way
_ROUNDING = 0.01  # of a length


def form_doubts(header: nibabel.Nifti1Header, shape: tuple[int, ...]) -> tuple[str, ...]:
    if not header["sform_code"]:
        return () if header["qform_code"] else (NO_ORIENTATION,)
    conflict = _conflict(header, shape)
    if conflict:
        return (f"The file has {conflict}; the sform was used.",)
    note = Note("The file has a spacing of 1 in its sform, and another in its pixdim, which was used.")
    return (note,) if has_placeholder_spacing(header) else ()


def has_placeholder_spacing(header: nibabel.Nifti1Header) -> bool:
    """Whether the sform only flips and swaps axes, while pixdim gives them a size, as in ACDC's files."""
    axes, pixdim = np.abs(header.get_sform()[:3, :3]), np.abs(header["pixdim"][1:4])
    is_plain = np.isin(axes, (0, 1)).all() and (axes.sum(0) == 1).all() and (axes.sum(1) == 1).all()
    long = header["dim"][1:4] > 1
    is_sized = (np.isfinite(pixdim) & (pixdim > 0)).all() and (np.abs(pixdim - 1) > _ROUNDING)[long].any()
    return bool(header["sform_code"] and is_plain and is_sized)


def _conflict(header: nibabel.Nifti1Header, shape: tuple[int, ...]) -> str | None:
    sform, pixdim = header.get_sform(), np.abs(header["pixdim"][1:4])
    if has_placeholder_spacing(header):
        sform[:3, :3] *= pixdim
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    long = np.array(shape) > 1  # an axis of one voxel has no spacing or direction to compare
    if not (long.any() and np.isfinite(sform).all() and spacing[long].all()):
        return None  # the reader refuses such a grid
    is_unset = not header["qform_code"] and np.isin(pixdim, (0, 1)).all()
    if not is_unset and not (np.abs(spacing - pixdim) <= _ROUNDING * spacing)[long].all():
        return "one voxel size in its sform and another in its pixdim"
    if not header["qform_code"]:
        return None
    try:
        qform = header.get_qform()
    except (ValueError, nibabel.spatialimages.HeaderDataError):
        return "a damaged qform beside its sform"
    axes = sform[:3, :3][:, long] / spacing[long]
    if ((axes * qform[:3, :3][:, long]).sum(0) < _TURNED * pixdim[long]).any():
        return "a qform that is mirrored or turned against its sform"
    if header["qform_code"] < _FIRST_TEMPLATE_CODE <= header["sform_code"]:
        return None
    # A qform cannot hold a tilted gantry's shear, and comes only as near to it as a rotation can.
    shear = np.abs(axes.T @ axes - np.eye(long.sum())).max()
    allowed = max(spacing[long].min(), (_ROUNDING + shear) * np.linalg.norm((spacing * shape)[long]))
    distance = np.linalg.norm((qform - sform) @ corners(shape), axis=0).max()
    return None if distance <= allowed else "a qform that puts it elsewhere than its sform does"
