"""The monitor's page and its plots. No plot shows a case's id."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from uqmed.monitoring import ALARM_LEVEL
from uqmed.monitoring.stream import now
from uqmed.report.encoding import png
from uqmed.report.page import render
from uqmed.report.plots import Plot
from uqmed.results.records import ARRIVAL
from uqmed.service.status import Status, latest

_BLUE, _VERMILION, _GREY, _WASH = "#0072B2", "#D55E00", "#5b6570", "#fff0df"
_WINDOW = 20  # patients
_HIGHEST = 6  # powers of ten of evidence that are drawn
_LISTED = 200


def render_page(status: Status, plots: Sequence[Plot]) -> bytes:
    evidence = {"drift": _evidence_text(status.drift_evidence), "audit": _evidence_text(status.audit_evidence)}
    values = {"status": status, "plots": plots, "evidence": evidence, "level": round(ALARM_LEVEL), "most": _LISTED}
    return render("monitor.html.j2", time=now(), minute=minute, arrival=ARRIVAL, **values)


def minute(time: str) -> str:
    return time[:16].replace("T", " ")


def _evidence_text(log_evidence: np.ndarray) -> str:
    value = latest(log_evidence)
    return "over a million" if value > 1e6 else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def figures(status: Status) -> list[Plot]:
    found = []
    if status.rows and status.is_drift_tested:
        found.append(_plot("drift", "Evidence of drift", _drift, status))
    if len(status.audit_evidence):
        found.append(_plot("audit", "Evidence of a broken promise", _audit, status))
    if status.rows and status.is_drift_tested:
        found.append(_plot("shift_distance", "Distance from the calibration data", _distance, status))
        if "expected_quality" in status.arrivals[0]["scores"]:
            found.append(_plot("expected_quality", "Expected quality", _quality, status))
    if status.rows:
        found.append(_plot("accepted", "Accepted", _accepted, status))
    if len(status.audit_evidence):
        found.append(_plot("losses", "Audited losses", _losses, status))
    return found


def _plot(name: str, title: str, draw: Callable[[Axes, Status], str], status: Status) -> Plot:
    figure = Figure(figsize=(6.2, 3), dpi=150)
    figure.subplots_adjust(left=0.11, right=0.95, bottom=0.22, top=0.89)
    axes, last = figure.add_subplot(), status.arrivals[-1]["number"]
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ec", linewidth=0.7)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=8.5)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    if status.since:
        axes.axvspan(status.since - 0.5, last + 0.5, color=_WASH, zorder=0, linewidth=0)
    caption = draw(axes, status)
    days = {arrival["number"]: arrival["time"][:10] for arrival in status.arrivals}
    axes.set_xlim(0.5, last + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:,.0f}\n{days.get(round(number), '')}"))
    axes.set_xlabel("Patient, in order of arrival", fontsize=9)
    return Plot(name, title, caption, png(figure))


def _numbers(rows: Sequence[dict]) -> list[int]:
    return [row[ARRIVAL]["number"] for row in rows]


def _evidence(axes: Axes, numbers: list[int], log_evidence: np.ndarray, **style: str) -> None:
    axes.semilogy(numbers, np.exp(log_evidence.clip(-700, _HIGHEST * math.log(10))), color=_BLUE, **style)  # type: ignore[arg-type]
    axes.axhline(ALARM_LEVEL, color=_VERMILION, linestyle="--", linewidth=1.2)
    axes.annotate("alarm", (0.01, ALARM_LEVEL), xycoords=("axes fraction", "data"), va="bottom", color=_VERMILION)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.1), max(high, 200))
    axes.minorticks_off()


def _drift(axes: Axes, status: Status) -> str:
    _evidence(axes, _numbers(status.rows), status.drift_evidence)
    return "It starts at 1, and grows while new patients are more unusual or look harder than those before them."


def _audit(axes: Axes, status: Status) -> str:
    _evidence(axes, _numbers(status.counted), status.audit_evidence, marker=".")
    return "It grows while the audited patients' losses are above what was promised. It is a mean over the promises."


def _scores(axes: Axes, status: Status, name: str, sign: int) -> None:
    values = pd.Series([sign * arrival["scores"][name] for arrival in status.arrivals])
    values = values.where(values.abs() < 1e29)  # a case without a score counts as the worst
    axes.plot(_numbers(status.rows), values, ".", color=_GREY, markersize=3.5, alpha=0.6)
    axes.plot(_numbers(status.rows), values.rolling(_WINDOW, min_periods=3).median(), color=_BLUE)


def _distance(axes: Axes, status: Status) -> str:
    _scores(axes, status, "shift_distance", 1)
    axes.set_yscale("log")
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelsize=8.5)
    return f"Each patient's shift_distance, and the median of the last {_WINDOW}."


def _quality(axes: Axes, status: Status) -> str:
    _scores(axes, status, "expected_quality", -1)
    return f"Each patient's expected_quality, and the median of the last {_WINDOW}."


def _accepted(axes: Axes, status: Status) -> str:
    accepted = pd.Series([row["decision"] == "accept" for row in status.rows], dtype=float)
    axes.plot(_numbers(status.rows), accepted.rolling(_WINDOW, min_periods=1).mean(), color=_BLUE)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return f"The share of the last {_WINDOW} patients whose first case was accepted."


def _losses(axes: Axes, status: Status) -> str:
    for name, promise in status.promises.items():
        means = pd.Series(promise.losses).expanding().mean() / promise.allowed
        axes.plot(_numbers(status.counted), means, marker=".", markersize=3, label=name)
    axes.axhline(1, color=_VERMILION, linestyle="--", linewidth=1.2)
    latest_means = [(promise.observed or 0) / promise.allowed for promise in status.promises.values()]
    axes.set_ylim(0, max(3, 1.5 * max(latest_means)))  # the first few means swing widely
    axes.legend(fontsize=8, ncols=3, frameon=False)
    return "The mean loss so far under each promise, as a multiple of what it allows."
