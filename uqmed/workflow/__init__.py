"""What runs a bundle's stages."""

from uqmed.workflow.job import Job, current_job

__all__ = ["Job", "current_job"]
