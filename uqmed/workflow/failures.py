"""Turning what a user can mend into a few lines and a non-zero status."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from uqmed.errors import first_cause, input_error_in
from uqmed.files import is_disk_full
from uqmed.memory import is_out_of_memory

_OUT_OF_MEMORY = (
    "The memory ran out. Lower --batch_size, or the size that the network sees (--patch_size, --image_size or its "
    "windows). Without a GPU, lower --cache_gb too."
)
_DISK_FULL = "The disk is full. Free some space, and run the same command again."


@contextmanager
def stopped_with_a_message(scrub: Callable[[str], str] = str) -> Iterator[None]:
    """MONAI lets only ``SystemExit`` through without a traceback. ``UQMED_DEBUG=1`` keeps the traceback."""
    try:
        with _full_disk_named_once():
            yield
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Earlier models and finished cases are whole.") from None
    except Exception as error:
        message = (
            input_error_in(error)
            or (is_out_of_memory(first_cause(error)) and _OUT_OF_MEMORY)
            or (is_disk_full(error) and _DISK_FULL)
        )
        if os.environ.get("UQMED_DEBUG") or not message:
            raise
        raise SystemExit(f"Error: {scrub(str(message))}") from None


@contextmanager
def _full_disk_named_once() -> Iterator[None]:
    """MLflow's store fills up with the output folder. The tracker's warning of it waits until the job has survived."""
    ours, mlflows = logging.getLogger("uqmed"), logging.getLogger("mlflow.store.db.utils")
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if (is_full := is_disk_full(sys.exception())) and record.name == ours.name:
            held.append(record)
        return not is_full

    for logger in (ours, mlflows):
        logger.addFilter(passes)
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            held.clear()
        raise
    finally:
        for logger in (ours, mlflows):
            logger.removeFilter(passes)
        for record in held:
            ours.handle(record)
