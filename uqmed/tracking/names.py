"""Flat names, and descriptions, that MLflow accepts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MAX_NAME_LENGTH, MAX_DESCRIPTION_LENGTH = 250, 5000


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn ``{"a": {"b": 1}}`` into ``{"a/b": 1}``."""
    flat = {}
    for key, value in values.items():
        name = f"{prefix}/{key}" if prefix else str(key)
        flat.update(flatten(value, name) if isinstance(value, Mapping) else {name: value})
    return flat


def legal_name(name: str) -> str:
    """Return ``name`` if MLflow accepts it on every system, and otherwise with ``_`` for what it refuses."""
    parts = re.sub(r"[^/\w.\- ]", "_", name[:MAX_NAME_LENGTH]).split("/")
    # MLflow also wants a name to be a relative path in normal form.
    return "/".join(re.sub(r"^\.(?=\.|$)", "_", part) for part in parts if part) or "_"


def plain_markdown(lines: Sequence[str]) -> str:
    """A paragraph for each line, in which a structure's or a folder's name stays text."""
    escaped = (re.sub(r"[\\`*_\[\]<>&~|#]", lambda match: f"&#{ord(match[0])};", line) for line in lines)
    return "\n\n".join(escaped)[:MAX_DESCRIPTION_LENGTH]
