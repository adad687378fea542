"""Handlers for uqmed's stages, and for any MONAI engine whose inferer is a model's."""

from uqmed.handlers.checkpoints import Resume
from uqmed.handlers.classes import ClassResults
from uqmed.handlers.failures import FailureDetection
from uqmed.handlers.finished import SkipFinished
from uqmed.handlers.guarantees import GuaranteeCheck
from uqmed.handlers.maps import MapWriter
from uqmed.handlers.metrics import UncertaintyMetrics
from uqmed.handlers.mlflow import MLFlowHandler
from uqmed.handlers.progress import Progress
from uqmed.handlers.report import ReportWriter
from uqmed.handlers.tables import TableWriter
from uqmed.handlers.training import ClipGradients, KeepBest, MeanScore, Schedule

__all__ = [
    "ClassResults",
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
    "SkipFinished",
    "TableWriter",
    "UncertaintyMetrics",
]
