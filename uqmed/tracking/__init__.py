"""Recording a job in MLflow."""

from uqmed.tracking.tracker import SilentTracker, Tracker

__all__ = ["Tracker"]
