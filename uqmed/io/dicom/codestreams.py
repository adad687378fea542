"""Comparing compressed frames with their DICOM header before a decoder sees them.

Where the two disagree, decoders return scrambled rows, take the memory that the stream claims, or abort the process.
"""

import struct
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from uqmed.errors import InputError

START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
START_OF_SCAN = 0xDA
JPEG2000_SIZE = b"\xff\x4f\xff\x51"


def check_codestreams(path: Path, dataset: Dataset, frames: int) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.JPEG2000TransferSyntaxes:
        parse = _jpeg2000_layout
    elif syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
        parse = _jpeg_layout
    else:
        return
    for stream in generate_frames(dataset.PixelData, number_of_frames=frames):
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
