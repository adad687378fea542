"""Uncertainty maps, guarantees and triage for trained medical imaging networks."""

__version__ = "0.1.0"
