"""Reading the small text files that describe data, and the records that uqmed keeps about it."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from uqmed.errors import InputError
from uqmed.io.scan import Limits

Model = TypeVar("Model", bound=BaseModel)


def read_text(path: Path, limits: Limits) -> str:
    try:
        size = path.stat().st_size
        if size > limits.max_table_bytes:
            raise InputError(
                f"{path} has {size:,} bytes, and the limit is {limits.max_table_bytes:,}. "
                "Raise max_table_bytes if it really is that large."
            )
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


def validated(model: type[Model], content: dict[str, Any], path: Path) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"][:2])
        entry = f"entry '{where}'" if where else "entry"
        raise InputError(
            f"{path} has an unusable {entry}: {first['msg']}. Correct it, or restore the original."
        ) from None


def read_record(model: type[Model], path: Path | None) -> Model:
    """What an earlier run saved, or an empty record. The model's default ``format_version`` is the newest known."""
    if path is None or not path.exists():
        return model()
    content = read_json(path, Limits())
    version, known = content.get("format_version"), model.model_fields["format_version"].default
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so uqmed did not write it. Move it away.")
    if version > known:
        raise InputError(f"{path} has format version {version}, and this uqmed reads up to {known}. Upgrade uqmed.")
    return validated(model, content, path)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} stands twice")
        content[key] = value
    return content
