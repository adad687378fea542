"""Writing gzip files quickly."""

import struct
import zlib
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"  # deflate, with no name and no time
_SAMPLE_RUN, _SAMPLE_EVERY = 512, 37
_WORTHWHILE = 0.7


def write_gzip(file: BinaryIO, parts: Iterable[np.ndarray]) -> None:
    """Write contiguous arrays as one gzip stream, in which those that would hardly shrink are stored as they are.

    Floating-point maps shrink by about a tenth, and that would take longer than the network that made them.
    """
    file.write(_HEADER)
    checksum = length = 0
    for part in parts:
        data = part.reshape(-1).view(np.uint8)
        packer = zlib.compressobj(int(_shrinks(data)), wbits=-zlib.MAX_WBITS)
        file.write(packer.compress(data.data))
        file.write(packer.flush(zlib.Z_SYNC_FLUSH))  # ends on a whole byte, where the next part can go on
        checksum, length = zlib.crc32(data.data, checksum), length + len(data)
    file.write(zlib.compressobj(wbits=-zlib.MAX_WBITS).flush() + struct.pack("<II", checksum, length % 2**32))


def _shrinks(data: np.ndarray) -> bool:
    runs = data[: len(data) // _SAMPLE_RUN * _SAMPLE_RUN].reshape(-1, _SAMPLE_RUN)
    sample = runs[_SAMPLE_EVERY // 2 :: _SAMPLE_EVERY].tobytes()
    return not sample or len(zlib.compress(sample, 1)) < _WORTHWHILE * len(sample)
