"""Moving finished maps into place, over no file that uqmed did not write."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path

from uqmed.files import digest_of, file_digest, writing

_MAPS = ("prediction", "uncertainty", "lower", "upper", "probability", "label")


def digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def move_in(source: Path, target: Path, written: Mapping[str, str]) -> None:
    """Move a case's files. One in their way stays, unless it still has the digest that it was ``written`` with."""
    if not source.exists():
        return
    if not os.path.lexists(target):
        target.parent.mkdir(exist_ok=True)
        shutil.move(source, target)
        return
    names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    edited = {
        _whole(name)
        for name in names
        if os.path.lexists(path := target / name)
        and not (path.is_file() and file_digest(path) == written.get(name.as_posix()))
    }
    for name in (name for name in names if _whole(name) not in edited):
        for folder in reversed(name.parents[:-1]):
            (target / folder).mkdir(exist_ok=True)
            (target / folder).chmod(stat.S_IMODE((target / folder).stat().st_mode & (source / folder).stat().st_mode))
        shutil.move(source / name, target / name)


def _whole(name: Path) -> Path:
    """The slices of a DICOM series share a UID, so they are replaced together or not at all."""
    return name.parent if len(name.parts) > 2 else name


def write_alone(folder: Path, write: Callable[[Path], object]) -> Path:
    """Put the maps that ``write`` makes in ``folder``, or in one below it if it holds other maps. Say which."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
            write(source := Path(temporary, "maps"))
            new, target, numbers = digests(source), folder, count(1)
            while any(file_digest(path) != new.get(path.name) for name in _MAPS for path in target.glob(f"{name}.*")):
                target = folder / f"maps-{digest_of(new, next(numbers))[:12]}"
            move_in(source, target, new)
    return target
