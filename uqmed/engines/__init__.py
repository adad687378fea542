"""The stages' engines, on MONAI's trainers and evaluators."""

from uqmed.engines.calibrator import Calibrator
from uqmed.engines.evaluator import CaseEvaluator
from uqmed.engines.fitting import Trainable
from uqmed.engines.frozen_cache import FrozenCache
from uqmed.engines.training_pass import TrainingPass

__all__ = ["Calibrator", "CaseEvaluator", "FrozenCache", "Trainable", "TrainingPass"]
