"""The stages' engines, on MONAI's trainers and evaluators."""

from uqmed.engines.calibrator import Calibrator
from uqmed.engines.evaluator import CaseEvaluator
from uqmed.engines.fitting import MethodTrainer
from uqmed.engines.training_pass import TrainingPass
