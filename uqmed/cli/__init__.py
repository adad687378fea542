"""The command ``uqmed``."""

from uqmed.cli.main import main

__all__ = ["main"]
