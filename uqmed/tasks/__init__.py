"""All that differs between tasks, in one place for each."""

from uqmed.tasks.base import Task
from uqmed.tasks.classification import Classification
from uqmed.tasks.one_object import OneObject
from uqmed.tasks.regression import Regression
from uqmed.tasks.restoration import Restoration
from uqmed.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {task.name: task for task in (Regression, Segmentation, Classification, Restoration)}

__all__ = ["Classification", "OneObject", "Regression", "Restoration", "Segmentation"]
