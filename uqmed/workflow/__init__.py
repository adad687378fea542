"""What runs a bundle's stages."""

from uqmed.workflow.job import Job, current_job
from uqmed.workflow.names import class_names
from uqmed.workflow.survey import spread

__all__ = ["class_names", "current_job", "spread"]
