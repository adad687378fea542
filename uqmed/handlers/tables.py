"""``cases.csv`` and ``metrics.json``."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from ignite.engine import Engine

from uqmed.files import whole_file
from uqmed.handlers.base import Summary
from uqmed.handlers.recorder import Writer
from uqmed.model import UncertaintyModel
from uqmed.results.folder import CASES_FILE, METRICS_FILE
from uqmed.results.table import FORMAT_VERSION


class TableWriter(Writer):
    """Stores the final rows, and where there were labels the metrics. Attach it after the metrics' handlers.

    Args:
        scrub: Takes identifiers out of a message.
    """

    def __init__(self, model: UncertaintyModel, output_dir: str | Path, scrub: Callable[[str], str] = str) -> None:
        super().__init__(model, output_dir)
        self.scrub = scrub
        self.paths: list[Path] = []  # of what the last run wrote

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self.recorder.scrub = self.scrub

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        self.recorder.settle()
        self.paths = [self.recorder.results.path(CASES_FILE)]
        if summary.has_labels:
            numbers = {
                name: value for name, value in metrics.items() if isinstance(value, float) and math.isfinite(value)
            }
            with self.recorder.results.rewriting(METRICS_FILE, summary.rows) as path, whole_file(path) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **numbers}, indent=1) + "\n")
            self.paths.append(path)
