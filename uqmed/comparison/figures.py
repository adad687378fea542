"""The figures of a comparison's page."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from uqmed.comparison.plan import CLEAN
from uqmed.comparison.table import like_for_like, medians
from uqmed.report.encoding import png

_CLEAN_STYLE = {"color": "#0072B2", "marker": "o", "label": "Clean"}
_SHIFTED_STYLE = {"color": "#D55E00", "marker": "s", "markerfacecolor": "white", "label": "Shifted"}
_CONTROL_STYLE = {"color": "#6b7280", "marker": "|", "label": "Clean, for the seeds and cases that were shifted"}
_DASHES, _MARKERS = ("-", "--", ":"), "os^Dv"


def clean_and_shifted(table: pd.DataFrame, columns: Mapping[str, str]) -> bytes:
    """A panel for each metric, with each method's median and interval."""
    methods = list(medians(table, "quality"))
    figure = Figure((2 + 2.6 * len(columns), 1.3 + 0.32 * len(methods)), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    series = [(table, False, _CLEAN_STYLE, -0.14), (table, True, _SHIFTED_STYLE, 0.14)]
    if not (alike := like_for_like(table)).equals(table):
        series.append((alike, False, _CONTROL_STYLE, 0.14))
    for axes, (column, title) in zip(panels, columns.items(), strict=True):
        for rows, shifted, style, offset in series:
            if found := medians(rows, column, shifted=shifted):
                value, low, high = np.array(list(found.values())).T
                places = [methods.index(method) + offset for method in found]
                reach = np.abs([value - low, high - value])
                axes.errorbar(value, places, xerr=reach, linestyle="", markersize=5, capsize=2, **style)
        axes.set_title(title, fontsize=10)
        axes.locator_params("x", nbins=3)
        axes.grid(color="#e6e9ec")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(methods)), [_as_text(method) for method in methods])
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return png(figure)


def by_severity(table: pd.DataFrame, columns: Mapping[str, str]) -> bytes:
    """A row for each metric and a panel for each corruption, from the seeds that were run under shift."""
    good = like_for_like(table[table["status"] == "ok"])
    corruptions = [name for name in good["corruption"].unique() if name != CLEAN.corruption]
    methods = good["method"].unique()
    size = (max(0.8 + 1.8 * len(corruptions), 8), 0.7 + 0.25 * np.ceil(len(methods) / 4) + 1.9 * len(columns))
    figure = Figure(size, dpi=150, layout="constrained")
    grid = figure.subplots(len(columns), len(corruptions), sharex=True, sharey="row", squeeze=False)
    for panels, (column, title) in zip(grid, columns.items(), strict=True):
        panels[0].set_ylabel(title.replace(", ", ",\n"), fontsize=9)
        for axes, corruption in zip(panels, corruptions, strict=True):
            rows = good[good["corruption"].isin([corruption, CLEAN.corruption])]
            for index, method in enumerate(methods):
                curve = rows[rows["method"] == method].groupby("severity")[column].median()
                style = {"linestyle": _DASHES[index % 3], "marker": _MARKERS[index % 5], "markersize": 3}
                axes.plot(curve, color=colormaps["tab10"](index % 10), linewidth=1, label=_as_text(method), **style)
            axes.spines[["top", "right"]].set_visible(False)
    for top, bottom, corruption in zip(grid[0], grid[-1], corruptions, strict=True):
        top.set_title(corruption.replace("_", " "), fontsize=10)
        bottom.set(xlabel="Severity", xticks=sorted(good["severity"].unique()))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return png(figure)


def _as_text(name: str) -> str:
    return name.replace("$", r"\$")
