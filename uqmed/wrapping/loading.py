"""Handing an image to a bundle's transforms as its own ``LoadImaged`` would have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import ITKReader, MetaTensor, NibabelReader, PILReader, PydicomReader
from monai.utils import convert_to_dst_type
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from PIL import Image

from uqmed.errors import InputError
from uqmed.io.grids import LPS_TO_RAS
from uqmed.transforms.preprocessing import IS_PICTURE

# In MONAI's order of preference.
_VOLUME_READERS = (NibabelReader, ITKReader, PydicomReader)
_PICTURE_READERS = (PILReader, ITKReader, PydicomReader)
_READERS = {*_VOLUME_READERS, *_PICTURE_READERS}
_HARMLESS_OPTIONS = {"mmap", "keep_file_open", "fallback_only", "force", "formats"}  # they change no voxel
_AXES_UNKNOWN = "so uqmed cannot give the network the image that it was trained on."


class Loading:
    """One key of a ``LoadImaged``. uqmed reads the file, and this gives it that reader's axes, affine and type.

    Args:
        steps: The transforms that follow, which say where they expect the channels.
    """

    def __init__(self, step: transforms.LoadImaged, key: str, steps: Sequence[Any]) -> None:
        if type(step).__call__ is not transforms.LoadImaged.__call__:
            raise InputError(f"The bundle reads with its own {type(step).__name__}, {_AXES_UNKNOWN} Use LoadImaged.")
        self.key, self._loader, self._steps = key, step._loader, steps
        place = step.keys.index(key)
        self._meta_key = step.meta_keys[place] or f"{key}_{step.meta_key_postfix[place]}"
        self._volumes, self._pictures = self._reader(_VOLUME_READERS), self._reader(_PICTURE_READERS)

    def __call__(self, image: MetaTensor, *, is_2d: bool) -> tuple[dict[str, Any], np.ndarray]:
        """The loader's entries, and the way from their affine's space to the image's.

        With ``is_2d`` the transforms take one slice, which then loses its third axis.
        """
        is_picture = image.meta[IS_PICTURE]
        reader = self._pictures if is_picture else self._volumes
        values, true = image.as_tensor().numpy(), image.affine.numpy()
        if is_picture:  # readers start from (column, row)
            values, true = _converted(values, reader).swapaxes(1, 2), true[:, [1, 0, 2, 3]]
        if getattr(reader, "as_closest_canonical", False):
            turn = io_orientation(true)
            true = true @ inv_ornt_aff(turn, values.shape[1:])
            values = np.moveaxis(apply_orientation(np.moveaxis(values, 0, -1), turn), -1, 0)
        is_flat = is_picture or (is_2d and values.shape[-1] == 1)
        order = _axis_order(reader, is_flat)
        stated = true if not is_picture else np.eye(4) if isinstance(reader, PILReader) else LPS_TO_RAS
        if isinstance(reader, PydicomReader):  # the others leave the affine as it is when they swap axes
            stated = stated[:, [*order, 3]]
        is_ras = getattr(reader, "affine_lps_to_ras", True)
        stated = stated if is_ras else LPS_TO_RAS @ stated
        values = values.transpose(0, *(axis + 1 for axis in order))
        loaded = self._as_loaded(values[..., 0] if is_flat else values, reader, is_picture)
        loaded.affine = torch.tensor(stated)
        loaded.meta.update(space="RAS" if is_ras else "LPS", original_affine=stated.copy(), filename_or_obj=self.key)
        entries = {self.key: loaded} if self._loader.image_only else {self.key: loaded, self._meta_key: loaded.meta}
        return entries, true[:, [*order, 3]] @ np.linalg.inv(stated)

    def check_slice_order(self) -> None:
        """For a network that takes volumes."""
        reorients = any(isinstance(step, transforms.Orientationd) for step in self._steps)
        if isinstance(self._volumes, PydicomReader) and not reorients:
            raise InputError(
                f"The bundle's PydicomReader stacks slices by their numbers, not their places, {_AXES_UNKNOWN} "
                "Add an Orientationd with the axes of the training images."
            )

    def _reader(self, known: Sequence[type]) -> Any:
        """MONAI gives each reader the options, and those that do not know one fail on it."""
        readers, named = self._loader.readers, None if self._loader.auto_select else self._loader.readers[-1]
        if named is not None and type(named) not in _READERS:
            raise InputError(
                f"The bundle reads with a {type(named).__name__}, {_AXES_UNKNOWN} "
                "Name a NibabelReader, ITKReader, PydicomReader or PILReader that gives the same axes."
            )
        usual = [reader for kind in known for reader in readers if type(reader) is kind]
        for reader in [named] if type(named) in known else usual:
            if not (unknown := _unknown_options(reader)):
                return reader
        if any(type(reader) in _READERS and not _unknown_options(reader) for reader in ([named] if named else readers)):
            return known[0]()  # the options are for the other kind of image
        options = ", ".join(sorted(unknown))
        raise InputError(f"The bundle's LoadImaged has the option {options}, {_AXES_UNKNOWN} Remove it.")

    def _as_loaded(self, values: np.ndarray, reader: Any, is_picture: bool) -> MetaTensor:
        """From (channel, ...). A list of files is stacked first, while a picture has its colours last."""
        stated = [
            step.adjuster.input_channel_dim
            for step in self._steps
            if isinstance(step, transforms.EnsureChannelFirstd) and self.key in step.keys
        ]
        place = next((dim for dim in (*stated[:1], getattr(reader, "channel_dim", None)) if dim is not None), None)
        if self._loader.ensure_channel_first:
            place = 0
        elif not isinstance(place, int):
            place = None if len(values) == 1 else -1 if is_picture and len(values) == 3 else 0
        shape = np.array(values.shape[1:])
        array = np.array(values[0] if place is None else np.moveaxis(values, 0, place), order="C")
        array = convert_to_dst_type(array, array, dtype=self._loader.dtype)[0]
        meta = {"original_channel_dim": float("nan") if place is None else place, "spatial_shape": shape}
        return MetaTensor(torch.as_tensor(array), meta=meta)


def _unknown_options(reader: Any) -> set[str]:
    return reader.kwargs.keys() - _HARMLESS_OPTIONS


def _axis_order(reader: Any, is_flat: bool) -> tuple[int, int, int]:
    """Of (i, j, k) or (column, row, 1). Reversed indexing means the one for Pillow, and its opposite for ITK."""
    if isinstance(reader, ITKReader) and reader.reverse_indexing:
        return (1, 0, 2) if is_flat else (2, 1, 0)
    by_rows = not reader.reverse_indexing if isinstance(reader, PILReader) else not getattr(reader, "swap_ij", True)
    return (1, 0, 2) if by_rows else (0, 1, 2)


def _converted(values: np.ndarray, reader: Any) -> np.ndarray:
    """A picture (channel, row, column, 1) after a ``PILReader``'s converter."""
    if not callable(getattr(reader, "converter", None)):
        return values
    pixels = np.moveaxis(values[..., 0], 0, -1)
    pixels = pixels.astype(np.uint8) if np.array_equal(pixels, pixels.clip(0, 255).round()) else pixels
    if len(values) != 1 and (len(values) != 3 or pixels.dtype != np.uint8):
        raise InputError("The bundle converts its pictures with Pillow. Give one that is grey, or RGB of 8 bits.")
    result = np.atleast_3d(
        np.asarray(reader.converter(Image.fromarray(pixels[..., 0] if len(values) == 1 else pixels)))
    )
    if result.shape[:2] != pixels.shape[:2]:
        raise InputError("The converter of the bundle's PILReader changes a picture's size. Use Resized in its place.")
    return np.moveaxis(result, -1, 0)[..., None].astype(np.float32)
