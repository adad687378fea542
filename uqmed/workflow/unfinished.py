"""What a job leaves in its output folder until it has finished, so that the same command can go on with it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from uqmed import processes
from uqmed.files import WriteError, whole_file

logger = logging.getLogger(__name__)


class Unfinished:
    """A folder for checkpoints. ``recipe`` tells this job's settings from any other's."""

    def __init__(self, output_dir: Path, recipe: str) -> None:
        self.folder = output_dir / ".unfinished"
        self._recipe = recipe
        self._own = {self.folder / "claim"}

    def checkpoint(self, name: str) -> Path:
        self._own.add(path := self.folder / f"{name}.pt")
        return path

    def claim(self, weights: str) -> None:
        """Note that the weights with this digest are only a step of this job, which may therefore replace them."""
        with whole_file(self.folder / "claim") as partial:
            partial.write_text(f"{self._recipe} {weights}")

    def has_claimed(self, weights: str) -> bool:
        return (self.folder / "claim").exists() and (self.folder / "claim").read_text() == f"{self._recipe} {weights}"

    def clear(self) -> None:
        """A killed job with other settings keeps its checkpoints."""
        for path in (*self._own, *self.folder.glob(".partial-*")):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


@contextmanager
def alone_in(output_dir: Path) -> Iterator[None]:
    """Wait until no other job writes to the folder. The system frees the lock of a job that is killed."""
    lock, is_new = FileLock(path := output_dir / ".job.lock"), not output_dir.exists()
    try:
        if processes.is_first():
            lock.acquire(timeout=0)
    except Timeout:
        logger.info("Another job is writing to %s. Waiting for it to end.", output_dir)
        lock.acquire()
    except OSError as error:
        raise WriteError(f"Cannot write to {output_dir}: {error.strerror}. Choose another --output_dir.") from error
    try:
        processes.wait_for_all()
        yield
    finally:
        if is_new and lock.is_locked and list(output_dir.iterdir()) == [path]:  # the job was refused before any work
            with suppress(OSError):
                path.unlink()
                output_dir.rmdir()
        lock.release()
