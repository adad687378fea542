"""Where NRRD and MetaImage files keep their voxels."""

import re
import zlib
from pathlib import Path

from uqmed.io.refusals import DamageError

LONGEST_HEADER = 1 << 20
DATA_FILE_FIELD = re.compile(r"^(?:data ?file:|ElementDataFile\s*=)[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
COMPRESSED_FIELD = re.compile(r"^(?:encoding: *gz|CompressedData\s*=\s*[T1])", re.MULTILINE | re.IGNORECASE)
END_OF_HEADER = re.compile(rb"\ANRRD.*?\r?\n\r?\n|^ElementDataFile\s*=[^\n]*\n", re.MULTILINE | re.DOTALL)


def header_text(path: Path) -> str:
    with path.open("rb") as file:
        text = file.read(LONGEST_HEADER).decode(errors="surrogateescape")
    return re.split(r"\r?\n\r?\n", text, maxsplit=1)[0] if text.startswith("NRRD") else text


def data_files(path: Path) -> list[Path]:
    """The files that hold the voxels; none where the header's own file does."""
    text = header_text(path)
    field = DATA_FILE_FIELD.search(text)
    if field is None or field[1].upper() == "LOCAL":
        return []
    if field[1].split()[:1] == ["LIST"]:
        names = [line.strip() for line in text[field.end() :].splitlines() if line.strip()]
    elif numbered := re.fullmatch(r"(\S*%\d{0,2}d[^\s%]*) (\d{1,5}) (\d{1,5}) ([1-9]\d*)(?: \d)?", field[1]):
        first, last, step = map(int, numbered.groups()[1:])
        names = [numbered[1] % number for number in range(first, last + 1, step)]
    else:
        names = [field[1]]
    if any("\0" in name for name in names):
        raise DamageError
    return [path.parent / name for name in names]


def verify_checksums(path: Path) -> None:
    """Raise for damaged compressed voxels, of which ITK returns whatever it could unpack."""
    text = header_text(path)
    if not COMPRESSED_FIELD.search(text) or re.search(r"^(line ?skip:|HeaderSize *=) *[1-9]", text, re.MULTILINE):
        return
    with path.open("rb") as file:
        header = END_OF_HEADER.search(file.read(LONGEST_HEADER))
    streams = [(data_file, 0) for data_file in data_files(path)] or [(path, header.end() if header else 0)]
    for data_file, offset in streams:
        stream = zlib.decompressobj(wbits=zlib.MAX_WBITS + 32)  # either a zlib or a gzip wrapper
        with data_file.open("rb") as file:
            file.seek(offset)
            while not stream.eof and (block := file.read(1 << 14)):
                stream.decompress(block)
        if not stream.eof:
            raise DamageError
