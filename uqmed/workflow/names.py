"""Class names as a config's setting. They come from the data, and MONAI would run or rewrite some of them."""

import re
from collections.abc import Sequence


def escaped(names: Sequence[str]) -> list[str]:
    return [re.sub(r"[$@%#\\]", lambda match: f"\\x{ord(match[0]):02x}", name) for name in names]


def class_names(setting: Sequence[str] | str) -> list[str] | None:
    """The names as they were written, or None while the setting is still ``auto``."""
    if isinstance(setting, str):
        return None
    return [re.sub(r"\\x([0-9a-f]{2})", lambda match: chr(int(match[1], 16)), name) for name in setting]
