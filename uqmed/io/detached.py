"""The data files that NRRD and MetaImage headers point to."""

import re
from pathlib import Path

LONGEST_HEADER = 1 << 20
DATA_FILE_FIELD = re.compile(r"^(?:data ?file:|ElementDataFile\s*=)[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)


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
    return [path.parent / name for name in names]
