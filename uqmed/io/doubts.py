"""Sentences on what was guessed in reading a file. They reach a case's row, so none holds a path."""

import logging
from typing import Protocol

from uqmed.io.refusals import describe
from uqmed.io.scan import Scan, Source

logger = logging.getLogger(__name__)

NO_ORIENTATION = "The file states no orientation, so left and right are a guess."


class Doubted(Protocol):
    @property
    def doubts(self) -> tuple[str, ...]: ...


def doubts_about(role: str, scan: Doubted) -> tuple[str, ...]:
    """Readers speak of "The file". A case has several, so this says which, as in "The label's file"."""
    return tuple(type(doubt)(doubt.replace("The file", f"The {role}'s file", 1)) for doubt in scan.doubts)


def logged(source: Source, scan: Scan) -> Scan:
    """Training and ``uqmed check`` write no rows, so they learn of a doubt from the log."""
    for doubt in scan.doubts:
        logger.warning("%s: %s", describe(source), doubt)
    return scan
