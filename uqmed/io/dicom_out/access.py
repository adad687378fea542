"""Derived objects carry their patient's tags, so nobody may read them who cannot read their source."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uqmed.files import writing
from uqmed.io.scan import DicomSeries


@contextmanager
def as_private_as(source: DicomSeries, folder: Path) -> Iterator[None]:
    """Make ``folder``, closed to others while it is filled. Then open it as far as the source and the umask allow."""
    with writing(folder):
        folder.mkdir(parents=True)
        usual = folder.stat()
        folder.chmod(stat.S_IMODE(usual.st_mode) & ~0o077)
    yield
    allowed = _allowed(source, usual.st_gid)
    with writing(folder):
        for path in folder.rglob("*"):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & allowed)
        folder.chmod(stat.S_IMODE(usual.st_mode) & allowed)


def _allowed(source: DicomSeries, group: int) -> int:
    """A mask of modes. To read a file, one also has to pass every folder above it."""
    files = [file.resolve() for file in source.files]
    needs = dict.fromkeys(files, stat.S_IROTH) | {folder: stat.S_IXOTH for file in files for folder in file.parents}
    allowed = 0o7755
    for path, bit in needs.items():
        found = path.stat()
        by_group, by_others = found.st_mode & bit << 3, found.st_mode & bit
        if not (by_group and (by_others or found.st_gid == group)):
            allowed &= ~0o070
        if not (by_group and by_others):
            allowed &= ~0o007
    return allowed
