"""Scales, guarantees, the quality estimate, shift and triage."""

from uqmed.calibration.guarantees import Guarantee
from uqmed.calibration.triage import TriageRule

__all__ = ["Guarantee", "TriageRule"]
