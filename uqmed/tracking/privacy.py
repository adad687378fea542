"""What must stay out of a tracking store."""

import re
from collections.abc import Mapping
from os import PathLike

_URI = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_SECRET_NAME = re.compile(r"(^|[\W_])(password|passwd|secret|token|credentials?|(api|access)_?key)$", re.IGNORECASE)
_PATH_NAME = re.compile(r"(^|[\W_])(dir|directory|folder|root|path|file|filename|uri|url)s?($|/)", re.IGNORECASE)
# A separator, a home folder, or a file's ending (which a number such as 1.e-3 or 0.1rc1 is not).
_PATH_TEXT = re.compile(r"[/\\]|^~|\.[A-Za-z][A-Za-z0-9]{1,10}$")


def without_credentials(uri: str) -> str:
    """Return ``uri`` without user, password and query."""
    scheme = match.group() if (match := re.match(r"[\w+.-]+://", uri)) else ""
    credentials, _, address = uri.removeprefix(scheme).rpartition("@")
    if "?" in credentials:  # The "@" may then belong to the query, and what follows it may be secret.
        return f"{scheme}***"
    return scheme + address.partition("?")[0]


def setting_as_text(name: str, value: object) -> str:
    """Return a setting's value with any secret taken out."""
    if _SECRET_NAME.search(name):
        return "***"
    return _URI.sub(lambda match: without_credentials(match.group()), str(value))


def may_hold_path(name: str, value: object) -> bool:
    """Tell whether a setting could name a file or folder. The name counts too: ``smith`` is a fine relative path."""
    if value is None or isinstance(value, bool):
        return False
    return bool(_PATH_NAME.search(name)) or looks_like_path(value)


def looks_like_path(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(looks_like_path(key) or may_hold_path(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return any(map(looks_like_path, value))
    return isinstance(value, PathLike) or bool(_PATH_TEXT.search(str(value)))
