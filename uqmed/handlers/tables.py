"""``cases.csv`` and ``metrics.json``."""

import json
import math
from pathlib import Path

from uqmed.handlers.recorder import Writer
from uqmed.results import CASES_FILE, FORMAT_VERSION, METRICS_FILE
from uqmed.summary import Findings


class TableWriter(Writer):
    """Writes ``cases.csv``, and where there were labels ``metrics.json``.

    Example:
        >>> TableWriter(model, "results").attach(evaluator)
    """

    def write(self, findings: Findings) -> list[Path]:
        results = self.recorder.results
        paths = [results.path(CASES_FILE)]  # which is kept up with any writer, as it lists the maps
        if findings.stage == "evaluate":
            numbers = {name: value for name, value in findings.metrics.items() if math.isfinite(value)}
            text = json.dumps({"format_version": FORMAT_VERSION, **numbers}, indent=1) + "\n"
            paths.append(results.rewrite(METRICS_FILE, text.encode(), findings.rows))
        return paths
