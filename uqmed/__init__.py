"""Uncertainty maps, per-patient guarantees and triage for trained medical imaging networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uqmed.api import Model, attach, load
    from uqmed.errors import InputError
    from uqmed.model import Result
    from uqmed.pipeline import CaseResult, Pipeline

__version__ = "0.1.0"
__all__ = ["CaseResult", "InputError", "Model", "Pipeline", "Result", "attach", "load"]

_HOMES = {"InputError": "errors", "Result": "model", "CaseResult": "pipeline", "Pipeline": "pipeline"}


def __getattr__(name: str) -> Any:
    """Importing MONAI takes seconds, which ``uqmed --help`` should not."""
    if name not in __all__:
        raise AttributeError(f"module 'uqmed' has no attribute {name!r}")
    return getattr(import_module(f"uqmed.{_HOMES.get(name, 'api')}"), name)
