"""``comparison.csv``, and its medians over seeds."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqmed.comparison.plan import CLEAN, CONTROL, Condition
from uqmed.comparison.trials import Trial
from uqmed.files import WriteError, whole_file
from uqmed.results.table import spreadsheet_cell

FORMAT_VERSION = 1
_FIRST = ("method", "seed", "corruption", "severity")
_LAST = (
    *("added_parameters", "train_seconds", "train_cpu_seconds", "fit_seconds", "fit_cpu_seconds", "predict_seconds"),
    *("split", "folder", "status", "message"),
)
_HEADLINE = ("quality", "nll", "correlation", "failure_uncertainty_auroc", "failure_expected_quality_auroc")
_RESAMPLES = 2000


class Median(NamedTuple):
    """Over seeds, with the central 95% of the medians of resampled seeds. One seed gives no interval."""

    value: float
    low: float
    high: float


def rows_of(trial: Trial, conditions: Sequence[Condition], scrub: Callable[[str], str]) -> Iterator[dict[str, Any]]:
    for condition in conditions:
        row = {"method": trial.method, "seed": trial.seed, **condition._asdict(), **trial.costs}
        row["folder"] = f"runs/{trial.folder.name}"
        if condition in trial.results:
            yield row | trial.results[condition] | {"status": "ok", "message": ""}
        else:
            yield row | {"status": "error", "message": scrub(trial.failure)}


def write_table(path: Path, rows: Sequence[dict[str, Any]], split: str) -> pd.DataFrame:
    if path.exists() and not path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(b"method"):
        raise WriteError(f"{path} is a table that uqmed did not write. Choose another output_dir.")
    table = pd.DataFrame(rows).assign(split=split)
    metrics = [name for name in table if name not in _FIRST + _LAST]
    table = table.reindex(columns=[*_FIRST, *metrics, *_LAST]).assign(format_version=FORMAT_VERSION)
    with whole_file(path) as partial:
        texts = {name: table[name].map(spreadsheet_cell) for name in ("method", "message")}
        table.assign(**texts).to_csv(partial, index=False, float_format="%.8g")
    return table


def medians(table: pd.DataFrame, column: str, *, shifted: bool = False) -> dict[str, Median]:
    """For each method. Under shift, a seed's figure is its mean over the conditions that give every method one."""
    chosen = table["severity"] > 0 if shifted else table["corruption"] == CLEAN.corruption
    rows = table[chosen & (table["status"] == "ok")]
    if column not in rows or rows.empty:
        return {}
    if shifted:  # where all of a method's cases fail, it has no AUROC
        rows = rows[rows.groupby(["seed", "corruption", "severity"])[column].transform(lambda each: each.notna().all())]
    by_seed = rows.groupby(["method", "seed"], sort=False)[column].mean().dropna()
    return {str(method): _median(values.to_numpy()) for method, values in by_seed.groupby("method", sort=False)}


def like_for_like(table: pd.DataFrame) -> pd.DataFrame:
    """The shifted rows, with clean ones of the same seeds and cases."""
    rows = table[table["seed"].isin(table.loc[table["severity"] > 0, "seed"])]
    if CONTROL.corruption not in set(rows["corruption"]):
        return rows
    return rows[rows["corruption"] != CLEAN.corruption].replace({"corruption": {CONTROL.corruption: CLEAN.corruption}})


def _median(values: np.ndarray) -> Median:
    resampled = np.median(np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))), axis=1)
    return Median(float(np.median(values)), *np.quantile(resampled, [0.025, 0.975]).tolist())


def headline(table: pd.DataFrame) -> str:
    columns = {name: found for name in _HEADLINE if (found := medians(table, name))}
    values = {name: {method: median.value for method, median in found.items()} for name, found in columns.items()}
    return f"Medians on clean cases:\n{pd.DataFrame(values).to_string(float_format='{:.3f}'.format)}" if values else ""
