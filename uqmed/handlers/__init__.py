"""Handlers for uqmed's stages, and for any MONAI engine whose inferer is a model's."""

from uqmed.handlers.checkpoints import Resume
from uqmed.handlers.maps import MapWriter
from uqmed.handlers.metrics import FailureDetection, GuaranteeCheck, UncertaintyMetrics
from uqmed.handlers.mlflow import MLFlowHandler
from uqmed.handlers.progress import Progress
from uqmed.handlers.report import ReportWriter
from uqmed.handlers.tables import TableWriter
from uqmed.handlers.training import ClipGradients, KeepBest, MeanScore, Schedule

__all__ = [
    "ClipGradients",
    "FailureDetection",
    "GuaranteeCheck",
    "KeepBest",
    "MLFlowHandler",
    "MapWriter",
    "MeanScore",
    "Progress",
    "ReportWriter",
    "Resume",
    "Schedule",
    "TableWriter",
    "UncertaintyMetrics",
]
