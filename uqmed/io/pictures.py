"""PNG, JPEG and TIFF, turned the way that a viewer shows them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from uqmed.errors import InputError
from uqmed.io.refusals import check_size
from uqmed.io.scan import Limits
from uqmed.io.tiff import read_deep_tiff


@dataclass(frozen=True)
class Picture:
    values: np.ndarray  # (channel, row, column), in the stored type
    alpha: np.ndarray | None = None
    palette_indices: np.ndarray | None = None
    is_jpeg: bool = False

    @property
    def doubts(self) -> tuple[str, ...]:
        """Alpha is dropped, which is harmless where it hides only black."""
        if self.alpha is None or not self.values[:, self.alpha < self.alpha.max() / 2].any():
            return ()
        return ("The file has transparent pixels, whose hidden colours were read as part of the picture.",)


def read_picture(path: Path, limits: Limits) -> Picture:
    # The content decides, as renamed files are common. Image.open would apply Pillow's size limit in place of ours.
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        if start.startswith(b"\x89PNG"):
            image = PngImageFile(file)
            if start[24] == 16 and start[25] != 0:  # Pillow would drop the lower byte
                raise InputError(f"{path} is a 16-bit PNG with colour or alpha. Save it as grey, or as TIFF.")
            if image.n_frames > 1:
                raise InputError(f"{path} is an animation of {image.n_frames} frames. Save one picture a file.")
            return _decode(path, image, limits)
        if start.startswith(b"\xff\xd8"):
            return _decode(path, JpegImageFile(file), limits)
        if start.startswith((b"II", b"MM")):
            deep = read_deep_tiff(path, limits)
            return _decode(path, TiffImageFile(file), limits) if deep is None else Picture(deep)
    raise InputError(f"{path} is no PNG, JPEG or TIFF, whatever its name says. Export it again as one of these.")


def _decode(path: Path, image: Image.Image, limits: Limits) -> Picture:
    check_size(path, image.size, limits, "pixels")
    is_jpeg = image.format == "JPEG"
    ImageOps.exif_transpose(image, in_place=True)
    indices = np.asarray(image) if image.mode == "P" else None
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    elif image.mode == "1":
        image = image.convert("L")
    elif len(image.getbands()) > 2 and image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    values = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    if image.mode in ("LA", "RGBA"):
        return Picture(values[:-1], alpha=values[-1], palette_indices=indices)
    return Picture(values, is_jpeg=is_jpeg)


def write_label_png(path: Path, labels: np.ndarray) -> None:
    """Write uint8 labels as palette indices: programs read the labels, and viewers show colours on black."""
    # Steps coprime with 256 make all colours differ, and 1 a bright yellow.
    palette = (np.arange(256)[:, None] * np.array([241, 199, 85]) % 256).astype(np.uint8)
    image = Image.fromarray(labels)
    image.putpalette(palette.tobytes())
    image.save(path)
