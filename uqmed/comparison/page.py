"""``comparison.html``: one file that asks the network for nothing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from uqmed.comparison import figures
from uqmed.comparison.table import Median, medians
from uqmed.files import whole_file
from uqmed.report.encoding import data_uri
from uqmed.report.names import number
from uqmed.report.page import render


class Column(NamedTuple):
    title: str
    better: int  # 1 where higher is better, −1 where lower is, and 0 where neither


# A table shows those of its columns that the task has.
_FIDELITY = {
    "psnr": Column("PSNR", 1),
    "ssim": Column("SSIM", 1),
    "dice": Column("Dice", 1),
    "iou": Column("IoU", 1),
    "accuracy": Column("Accuracy", 1),
}
_CALIBRATION = {
    "correlation": Column("Correlation", 1),
    "uce": Column("UCE", -1),
    "uce_over_mse": Column("UCE ÷ MSE", -1),
    "nll": Column("NLL", -1),
    "brier": Column("Brier", -1),
    "ece": Column("ECE", -1),
}
_UNSCALED = {f"unscaled_{name}": column for name, column in _CALIBRATION.items()}
_FAILURES = {
    "failure_base_rate": Column("Base rate", 0),
    "unscaled_failure_uncertainty_uaupr": Column("uAUPR, mean uncertainty", 1),
    "unscaled_failure_uncertainty_auroc": Column("AUROC, mean uncertainty", 1),
    "failure_expected_quality_uaupr": Column("uAUPR, expected quality", 1),
    "failure_expected_quality_auroc": Column("AUROC, expected quality", 1),
}
_BOUNDS = {
    "loss_interval": Column("Loss of the interval", 0),
    "foreground_width": Column("Its width", -1),
    "loss_outer": Column("Loss of the outer mask", 0),
    "loss_set": Column("Loss of the set", 0),
    "set_size": Column("Its size", -1),
    "shift_flagged": Column("Flagged for shift", 0),
    "triage_accepted_share": Column("Accepted", 0),
}
_COSTS = {
    "added_parameters": Column("Added parameters", 0),
    "train_seconds": Column("Plain network, s", 0),
    "fit_seconds": Column("Fit, s", 0),
    "predict_seconds": Column("Predict, s a case", 0),
}
_SCALED_WORDS = "Every method has its scale or temperature fitted on the val patients."
_UNSCALED_WORDS = "As the papers report their methods and baselines."
_FAILURE_WORDS = (
    "A case has failed if its quality is below the model's mean on clean cases. A random score has the base rate as "
    "its uAUPR. Mean uncertainty, unscaled, is the papers' score; expected quality is the one that triage uses."
)
_BOUND_WORDS = (
    "Means over patients. The bounds promise a loss of at most alpha on clean cases, and nothing under shift."
)
_COST_WORDS = "Times are on the clock. A variational method that retrains the network also runs the plain one, once."
_SECTIONS = (
    ("Accuracy and calibration", _SCALED_WORDS, _FIDELITY | _CALIBRATION),
    ("Calibration without scaling", _UNSCALED_WORDS, _UNSCALED),
    ("Failure detection", _FAILURE_WORDS, _FAILURES),
    ("Bounds and triage", _BOUND_WORDS, _BOUNDS),
)


class Table(NamedTuple):
    title: str
    words: str
    columns: dict[Column, dict[str, Median]]


def write_page(path: Path, table: pd.DataFrame, facts: Mapping[str, str], notes: Sequence[str]) -> None:
    clean = [_table(table, *section) for section in (*_SECTIONS, ("Cost", _COST_WORDS, _COSTS))]
    shifted = [_table(table, *section, shifted=True) for section in _SECTIONS]
    page = render(
        "comparison.html.j2",
        best=_best,
        facts=facts,
        notes=notes,
        methods=table["method"].unique(),
        seeds=table["seed"].nunique(),
        failures=table[table["status"] != "ok"].drop_duplicates(["method", "seed"]).to_dict("records"),
        clean=[each for each in clean if each.columns],
        shifted=[each for each in shifted if each.columns],
        figures=_figures(table, any(each.columns for each in shifted)),
    )
    with whole_file(path) as partial:
        partial.write_bytes(page)


def _table(table: pd.DataFrame, title: str, words: str, columns: dict[str, Column], *, shifted: bool = False) -> Table:
    found = {column: medians(table, name, shifted=shifted) for name, column in columns.items()}
    return Table(title, words, {column: values for column, values in found.items() if values})


def _figures(table: pd.DataFrame, has_shift: bool) -> dict[str, str]:
    known = {name: column.title for name, column in (_FIDELITY | _CALIBRATION | _FAILURES).items() if name in table}
    if not known:
        return {}
    fidelity = next(iter(known))
    scores = ("unscaled_failure_uncertainty_uaupr", "failure_expected_quality_uaupr")
    shown = {name: known[name] for name in (fidelity, "correlation", "nll", "brier", *scores) if name in known}
    pictures = {"Medians and intervals over seeds.": figures.clean_and_shifted(table, shown)}
    if has_shift:
        rows = {name: known[name] for name in (fidelity, "nll", "failure_expected_quality_auroc") if name in known}
        pictures["Each corruption by its severity."] = figures.by_severity(table, rows)
    return {caption: data_uri(png, "png") for caption, png in pictures.items()}


def _best(values: Mapping[str, Median], better: int) -> str | None:
    """The number that is shown bold, unless all methods have it."""
    if not better or len({number(median.value) for median in values.values()}) == 1:
        return None
    return number(max((median.value for median in values.values()), key=lambda value: better * value))
