"""Uncertainty maps, per-patient guarantees and triage for trained medical imaging networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uqmed.api import Model, attach, load
    from uqmed.errors import InputError
    from uqmed.model import Result

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "Result", "attach", "load"]

_HOMES = {"InputError": "errors", "Result": "model", "Model": "api", "attach": "api", "load": "api"}


def __getattr__(name: str) -> Any:
    """Importing MONAI takes seconds, which ``uqmed --help`` should not."""
    if name not in _HOMES:
        raise AttributeError(f"module 'uqmed' has no attribute {name!r}")
    return getattr(import_module(f"uqmed.{_HOMES[name]}"), name)
