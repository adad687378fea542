"""A frozen network with its method and its calibration, in memory and on disk."""

from uqmed.model.model import UncertaintyModel
from uqmed.model.result import Result

__all__ = ["UncertaintyModel"]
