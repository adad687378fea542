"""``cases.csv`` and ``metrics.json``."""

import csv
import json
import math
from collections.abc import Callable
from pathlib import Path

from uqmed.files import WriteError, whole_file
from uqmed.handlers.base import CaseHandler, Summary
from uqmed.handlers.report import REPORT_FILE
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import FIRST_COLUMNS

CASES_FILE, METRICS_FILE = "cases.csv", "metrics.json"
FORMAT_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class TableWriter(CaseHandler):
    """Writes a row for every case, and where there were labels the metrics. Attach it after the metrics' handlers.

    Args:
        scrub: Takes identifiers out of a message.
    """

    def __init__(self, model: UncertaintyModel, output_dir: str | Path, scrub: Callable[[str], str] = str) -> None:
        super().__init__(model)
        self.output_dir = Path(output_dir)
        self.scrub = scrub

    def reset(self) -> None:
        if (path := self.output_dir / CASES_FILE).exists():
            with path.open(encoding="utf-8", errors="replace") as file:
                if "expected_quality" not in file.readline():
                    raise WriteError(f"{path} is a table that uqmed did not write. Choose another output_dir.")

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        for row in summary.rows:
            row["message"] = self.scrub(row["message"])
        if not summary.has_labels:
            self._keep_evaluation()
        columns = list(dict.fromkeys([*FIRST_COLUMNS, *(name for row in summary.rows for name in row)]))
        with (
            whole_file(self.output_dir / CASES_FILE) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.DictWriter(file, [*columns, "format_version"])
            writer.writeheader()
            for row in summary.rows:
                writer.writerow(
                    {name: spreadsheet_cell(value) for name, value in row.items()} | {"format_version": FORMAT_VERSION}
                )
        if summary.has_labels:
            numbers = {
                name: value for name, value in metrics.items() if isinstance(value, float) and math.isfinite(value)
            }
            with whole_file(self.output_dir / METRICS_FILE) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **numbers}, indent=1) + "\n")

    def _keep_evaluation(self) -> None:
        """``infer`` finds the model in the folder where ``evaluate`` wrote, whose results it must not destroy."""
        if not (table := self.output_dir / CASES_FILE).exists():
            return
        with table.open(encoding="utf-8", errors="replace") as file:
            if "quality" not in file.readline().split(","):
                return
        for path in filter(Path.exists, (table, self.output_dir / REPORT_FILE)):
            path.replace(path.with_stem(f"evaluation_{path.stem}"))


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + value
    return f"{value:.7g}" if isinstance(value, float) else value
