"""Cases as tensors: whole ones for prediction, and cached ones for training."""

from uqmed.datasets.cases import CaseSet
from uqmed.datasets.classes import ClassReader
from uqmed.datasets.degraded import DegradedReader, count_channels
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.stored import StoredReader
from uqmed.datasets.training import TrainingSet

__all__ = ["CaseReader", "CaseSet", "ClassReader", "DegradedReader", "StoredReader", "TrainingSet", "count_channels"]
