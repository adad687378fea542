"""A model inside someone's own program, from image to images."""

from uqmed.pipeline.pipeline import CaseResult, Pipeline
