"""Turning what a user can mend into a few lines and a non-zero status."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from uqmed.errors import first_cause, input_error_in

_CONFIG_FAILURES = ("Failed to instantiate", "Failed to evaluate", "Cannot locate", "can not find expected ID")


@contextmanager
def stopped_with_a_message(scrub: Callable[[str], str] = str) -> Iterator[None]:
    """MONAI lets only ``SystemExit`` through without a traceback. ``UQMED_DEBUG=1`` keeps the traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Earlier models and finished cases are whole.") from None
    except Exception as error:
        if os.environ.get("UQMED_DEBUG") or (message := _message(error)) is None:
            raise
        raise SystemExit(f"Error: {scrub(message)}") from None


def _message(error: BaseException) -> str | None:
    if known := input_error_in(error):
        return str(known)
    cause = first_cause(error)
    if isinstance(cause, MemoryError | torch.OutOfMemoryError):
        return (
            "The memory ran out. Lower --batch_size, or the size that the network sees (--patch_size, --image_size or "
            "its windows). Without a GPU, lower --cache_gb too."
        )
    if any(words in str(error) for words in _CONFIG_FAILURES):
        item = str(error).splitlines()[0][:120]
        return f"The config cannot be built. {item}\n{type(cause).__name__}: {cause!s:.300}\nUQMED_DEBUG=1 shows where."
    return None
