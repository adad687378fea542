"""Recording a job in MLflow."""

from uqmed.tracking.tracker import Tracker

__all__ = ["Tracker"]
