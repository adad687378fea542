"""Reading the small text files that describe data."""

import json
from pathlib import Path
from typing import Any

from uqmed.errors import InputError
from uqmed.io.refusals import check_text_size
from uqmed.io.scan import Limits


def read_text(path: Path, limits: Limits) -> str:
    try:
        check_text_size(path, limits)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8; in Excel, choose 'CSV UTF-8'."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, limits: Limits) -> dict[str, Any]:
    text = read_text(path, limits)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeated_keys)
        json.dumps(content, ensure_ascii=False).encode()  # an escape can give half a character, which no file can hold
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or restore the original.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold one JSON object, in braces. Correct it, or restore the original.")
    return content


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} stands twice")
        content[key] = value
    return content
