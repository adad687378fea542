"""The command ``uqmed``."""

from uqmed.cli.main import main
