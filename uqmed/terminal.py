"""Terminals that lack some of our characters."""

import codecs
import io
import sys

_PLAIN = str.maketrans({"×": "x", "÷": "/", "…": "...", "³": "3", "−": "-", "σ": "sigma", "→": "->"})


def print_anywhere() -> None:
    codecs.register_error("plain", _plainly)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="plain")


def _plainly(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_PLAIN)
    return text.encode("ascii", "backslashreplace").decode(), error.end
