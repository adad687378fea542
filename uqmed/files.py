"""Writing files whole or not at all."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uqmed.errors import InputError, chain_of


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def is_disk_full(error: BaseException | None) -> bool:
    """Whether the system or SQLite said so, in this error or in one that led to it."""
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "database or disk is full" in str(cause)
        for cause in chain_of(error)
    )


def stops_the_run(error: BaseException) -> bool:
    """Whether the next case would fail in the same way."""
    return isinstance(error, WriteError) or is_disk_full(error)


def flush_to_disk(*paths: Path) -> None:
    """So that files, and the names in folders, outlast a power cut. Windows opens no folder."""
    for path in (path for path in paths if os.name == "posix" or path.is_file()):
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write there into a message."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder."
        ) from error


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces ``path`` once the block has succeeded."""
    # The name keeps its ending, from which image libraries take the format.
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def whole_folder(path: Path, *, outside: Path) -> Iterator[Path]:
    """Yield a path to make a folder at, which becomes ``path``. That must be new or empty, and not in ``outside``."""
    path = path.expanduser().absolute()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Choose a new one.")
    if path.resolve().is_relative_to(outside.resolve()):
        raise InputError(f"{path} lies inside {outside}, which is to stay as it is. Choose a folder outside it.")
    with whole_file(path) as partial:
        try:
            yield partial
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


class WriteError(InputError):
    """The output folder takes no more files, so going on with the next case is pointless."""
