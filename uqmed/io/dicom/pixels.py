"""Decoding the frames of a DICOM file, once they are known to match its header."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, iter_pixels, pixel_array

from uqmed.errors import InputError
from uqmed.io.dicom.datasets import claimed_shape, frame_count, functional_group, number
from uqmed.io.refusals import DamageError

# GDCM, which pydicom tries first, aborts the process on some damaged streams. It gets only what no other can read.
DECODERS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEG2000: "pillow",
    uid.JPEG2000Lossless: "pillow",
    uid.JPEGLSLossless: "pyjpegls",
    uid.JPEGLSNearLossless: "pyjpegls",
}
START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
START_OF_SCAN = 0xDA
JPEG2000_SIZE = b"\xff\x4f\xff\x51"
START_OF_TILE_PART = b"\xff\x90\x00\x0a"


def stored_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame's stored values as (row, column) or (row, column, sample)."""
    dataset = pydicom.dcmread(path, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # files without a preamble do not state it
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    _check_decodable(path, dataset)
    syntax = dataset.file_meta.TransferSyntaxUID
    count = 0
    if syntax in uid.JPEG2000TransferSyntaxes:
        streams = generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset))
        dataset.PixelData = encapsulate([*map(_without_counts_of_parts, streams)])
    if dataset.BitsAllocated == 1 and not syntax.is_compressed:
        frames = _bit_frames(dataset)
    elif syntax in uid.JPEG2000TransferSyntaxes and dataset.SamplesPerPixel == 1:
        # pydicom's iterator fails where it has to correct a stream's sign, which some scanners state wrongly.
        pixels = pixel_array(dataset, decoding_plugin=DECODERS.get(syntax, ""))
        frames = iter(pixels.reshape(-1, dataset.Rows, dataset.Columns))
    else:
        frames = iter_pixels(dataset, decoding_plugin=DECODERS.get(syntax, ""))
    for count, frame in enumerate(frames, start=1):
        if count > frame_count(dataset):
            break
        yield frame
    if count != frame_count(dataset):
        raise InputError(f"{path} does not hold the {frame_count(dataset)} frames that it claims. Export it again.")


def real_frames(path: Path, header: Dataset) -> Iterator[np.ndarray]:
    """Yield (channel, row, column) in the modality's own units."""
    for index, stored in enumerate(stored_frames(path)):
        mapping = functional_group(header, index, "RealWorldValueMappingSequence")
        if header.PhotometricInterpretation == "PALETTE COLOR":
            values = apply_color_lut(stored, header)[..., :3]
        elif header.get("SOPClassUID") == uid.ParametricMapStorage and "RealWorldValueSlope" in mapping:
            values = stored * number(mapping, "RealWorldValueSlope") + number(mapping, "RealWorldValueIntercept")
        elif "DoseGridScaling" in header:
            values = stored * float(number(header, "DoseGridScaling"))
        else:
            values = rescaled(stored, functional_group(header, index, "PixelValueTransformationSequence"))
        yield np.moveaxis(np.atleast_3d(values), -1, 0)


def rescaled(stored: np.ndarray, group: Dataset) -> np.ndarray:
    if group.get("ModalityLUTSequence"):
        return apply_modality_lut(stored.astype(np.int64), group)  # it finds the entries in the values' own type
    return stored * float(number(group, "RescaleSlope", 1)) + float(number(group, "RescaleIntercept", 0))


def _bit_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    """Frames of single bits follow each other within a byte, and pydicom's iterator fails on those that start there."""
    packed, size = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    if 8 * len(packed) < size * frame_count(dataset):
        raise DamageError
    for start in range(0, size * frame_count(dataset), size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _check_decodable(path: Path, dataset: Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    samples, allocated = number(dataset, "SamplesPerPixel"), number(dataset, "BitsAllocated")
    stored = number(dataset, "BitsStored", allocated)
    if not isinstance(syntax, uid.UID) or ("PixelData" in dataset and not dataset.PixelData):
        raise DamageError
    try:
        decoder = get_decoder(syntax)
        is_available = decoder.is_available
        if syntax == uid.JPEGExtended12Bit and stored > 8:  # GDCM and Pillow offer it, but for 8 bits only
            is_available = "pylibjpeg" in decoder.available_plugins
    except NotImplementedError:
        is_available = False
    if not is_available:
        raise InputError(f"{path} is compressed in a way that no installed decoder reads. Export it uncompressed.")
    _check_codestreams(path, dataset)
    if not syntax.is_compressed and "PixelData" in dataset:
        # pydicom would drop the surplus, and a wrong row length shears the image.
        bits = np.prod(claimed_shape(dataset)) * samples * allocated
        # Frames of single bits that are each padded to a byte have a smaller surplus, and displace one another.
        slack = 0 if allocated == 1 and frame_count(dataset) > 1 else dataset.Rows + 2
        if len(dataset.PixelData) > 2 * math.ceil(bits / 16) + slack and not _is_padded(dataset, bits // 8):
            raise InputError(f"{path} holds more pixels than its header describes. Export it again.")
        # Old editions allowed values in the upper bits of a word, and pydicom keeps only the lower ones.
        if stored <= number(dataset, "HighBit", 0) < allocated:
            raise InputError(
                f"{path} has a HighBit above its BitsStored, so its values are ambiguous. Export it again."
            )


def _is_padded(dataset: Dataset, size: int) -> bool:
    """Whether a row of zeros at most follows one frame, whose rows would not fit one another better if longer."""
    data, rows = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows
    if frame_count(dataset) > 1 or dataset.BitsAllocated == 1 or data[size:].any() or len(data) - size > size // rows:
        return False
    stated, longer = (
        np.abs(np.diff(data[: n - n % rows].reshape(rows, -1).astype(int), axis=0)) for n in (size, len(data))
    )
    return bool(stated.mean() <= longer.mean())


def _without_counts_of_parts(stream: bytes) -> bytes:
    """Some encoders count a tile's parts wrongly, for which Pillow refuses the stream. 0 leaves the count open."""
    mended, offset = bytearray(stream), stream.find(START_OF_TILE_PART, max(stream.find(JPEG2000_SIZE), 0))
    is_wrong = False
    while offset >= 0 and stream[offset : offset + 4] == START_OF_TILE_PART and offset + 12 <= len(stream):
        length, part, parts = struct.unpack_from(">IBB", stream, offset + 6)
        mended[offset + 11], is_wrong = 0, is_wrong or 0 < parts <= part
        offset += length or len(stream)
    return bytes(mended) if is_wrong else stream


def _check_codestreams(path: Path, dataset: Dataset) -> None:
    """Where stream and header disagree, decoders scramble rows, take the memory that is claimed, or abort."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.JPEG2000TransferSyntaxes:
        parse = _jpeg2000_layout
    elif syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
        parse = _jpeg_layout
    else:
        return
    for stream in generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset)):
        bits, *layout = parse(stream)
        fits = parse is _jpeg2000_layout or 2 <= bits <= dataset.BitsAllocated <= 16
        if not fits or layout != [dataset.Rows, dataset.Columns, dataset.SamplesPerPixel]:
            raise InputError(f"{path} has compressed pixels that do not match its header. Export it again.")


def _jpeg_layout(stream: bytes) -> tuple[int, ...]:
    """Bits, rows, columns and samples; zeros where the chain of markers is broken."""
    layout = broken = (0, 0, 0, 0)
    offset = 2
    while offset + 1 < len(stream) and stream[offset] == 0xFF and (marker := stream[offset + 1]) >= 0xC0:
        if marker == START_OF_SCAN:
            return layout
        if marker in START_OF_FRAME:
            layout = struct.unpack_from(">BHHB", stream, offset + 4)
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    return broken


def _jpeg2000_layout(stream: bytes) -> tuple[int, ...]:
    start = stream.partition(JPEG2000_SIZE)[2]
    right, bottom, left, top, samples, depth = struct.unpack_from(">4I16xHB", start, 4)
    return depth % 128 + 1, bottom - top, right - left, samples
