"""Turning what a user can mend into a few lines and a non-zero status."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from uqmed.errors import first_cause, input_error_in
from uqmed.memory import is_out_of_memory

_OUT_OF_MEMORY = (
    "The memory ran out. Lower --batch_size, or the size that the network sees (--patch_size, --image_size or its "
    "windows). Without a GPU, lower --cache_gb too."
)


@contextmanager
def stopped_with_a_message(scrub: Callable[[str], str] = str) -> Iterator[None]:
    """MONAI lets only ``SystemExit`` through without a traceback. ``UQMED_DEBUG=1`` keeps the traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Earlier models and finished cases are whole.") from None
    except Exception as error:
        message = input_error_in(error) or (is_out_of_memory(first_cause(error)) and _OUT_OF_MEMORY)
        if os.environ.get("UQMED_DEBUG") or not message:
            raise
        raise SystemExit(f"Error: {scrub(str(message))}") from None
