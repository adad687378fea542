"""``cases.csv`` and ``metrics.json``."""

import json
import math
from pathlib import Path

from uqmed.handlers.recorder import Writer
from uqmed.results import FORMAT_VERSION, METRICS_FILE, TABLE_FILES
from uqmed.summary import Findings


class TableWriter(Writer):
    """Writes ``cases.csv``, any ``structures.csv`` and ``lesions.csv``, and with labels ``metrics.json``.

    Example:
        >>> TableWriter(model, "results").attach(evaluator)
    """

    def write(self, findings: Findings) -> list[Path]:
        results = self.recorder.results
        # The tables are kept up with any writer, as they list the maps.
        paths = [path for path in map(results.path, TABLE_FILES) if path.exists()]
        if findings.stage == "evaluate":
            numbers = {name: value for name, value in findings.all_metrics.items() if math.isfinite(value)}
            text = json.dumps({"format_version": FORMAT_VERSION, **numbers}, indent=1) + "\n"
            paths.append(results.rewrite(METRICS_FILE, text.encode(), findings.rows))
        return paths
