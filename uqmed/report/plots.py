"""The plots of the page and of MLflow. None shows an image, a site's name or a case's id."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from uqmed.files import whole_file
from uqmed.report import names
from uqmed.report.encoding import png
from uqmed.structures.rows import STRUCTURES, Row
from uqmed.summary import Findings

# Okabe and Ito's colours. Markers or dashes repeat what they say, for print.
_BLUE, _ORANGE, _GREEN, _VERMILION, _PURPLE, _SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
_GREY = "#5b6570"
_STYLES = ((_BLUE, "o", "-"), (_ORANGE, "s", "--"), (_GREEN, "^", "-."), (_PURPLE, "D", ":"), (_SKY, "v", "--"))
_OF_UNITS = {"expected_quality": "expected_dice", "quality": "dice"}


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes


def plots(findings: Findings) -> Iterator[Plot]:
    """Those that the findings have the data for."""
    curves, quality = findings.curves, findings.quality_name
    continuous = "coverage" in curves
    if _units(findings, "volume", "true_volume").any():
        yield _plot("volumes", "Predicted and true volumes", _bland_altman, findings)
    if curves.get("reliability", {}).get("x"):
        yield _plot("reliability", "Reliability", _error_reliability if continuous else _class_reliability, findings)
    if continuous:
        yield _plot("coverage", "Coverage", _coverage, findings)
    if any(name.startswith("bound_") for name in curves):
        yield _plot("guarantees", "Guarantees at other levels", _guarantees, findings)
    if findings.stage == "calibrate" and any(promise.left_out is not None for promise in findings.promises):
        yield _plot("losses", "Each calibration patient left out", _left_out, findings)
    if any(name.startswith("risk_coverage_") for name in curves):
        yield _plot("risk_coverage", "Risk and coverage", _risk_coverage, findings)
    if _cases(findings, "expected_quality", "quality").size:
        is_right_or_wrong = findings.class_names or (findings.triage and findings.triage.right_or_wrong)
        draw = _share_right if is_right_or_wrong else _quality
        title = "Each validation patient left out" if findings.stage == "calibrate" else f"Expected and true {quality}"
        yield _plot("quality", title, draw, findings)
    elif len(_cases(findings, "expected_quality")) > 1:
        yield _plot("expected_quality", f"Expected {quality}", _expected_quality, findings)


def write_figures(folder: Path, findings: Findings) -> list[Path]:
    """Write the page's plots as PNG files."""
    paths = []
    for plot in plots(findings):
        paths.append(folder / f"{plot.name}.png")
        with whole_file(paths[-1]) as partial:
            partial.write_bytes(plot.png)
    return paths


def _plot(name: str, title: str, draw: Callable[[Axes, Findings], str], findings: Findings) -> Plot:
    figure = Figure(dpi=180)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ec", linewidth=0.7)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    caption = draw(axes, findings)
    # The legend goes below, where it hides no outlier. Margins are set in inches, as a layout engine would draw twice.
    legend = 0.15 + 0.19 * math.ceil(len(axes.get_legend_handles_labels()[1]) / 2)
    height = 3.5 + legend
    figure.set_size_inches(4, height)
    figure.subplots_adjust(left=0.18, right=0.945, bottom=(legend + 0.46) / height, top=1 - 0.32 / height)
    figure.legend(loc="lower left", ncols=2, fontsize=9, frameon=False, columnspacing=1)
    return Plot(name, title, caption, png(figure))


def _diagonal(axes: Axes, label: str) -> None:
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    ends = min(left, bottom), max(right, top)
    axes.plot(ends, ends, color=_GREY, linewidth=1, linestyle=(0, (4, 3)), label=label, zorder=1)
    axes.set(xlim=ends, ylim=ends)


def _in_percent(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _error_reliability(axes: Axes, findings: Findings) -> str:
    curve = findings.curves["reliability"]
    axes.plot(curve["x"], curve["y"], color=_BLUE, marker="o", markersize=4, label="Foreground voxels, in tenths")
    axes.set(xlabel="Predicted RMS error", ylabel="Observed RMS error", xlim=(0, None))
    _diagonal(axes, "Calibrated")
    return "Above the diagonal, errors are larger than the uncertainty says."


def _class_reliability(axes: Axes, findings: Findings) -> str:
    variants = {"": "With uncertainty", "plain_": "Plain network", "tempered_": "Plain, with temperature"}
    for (prefix, label), (colour, marker, _) in zip(variants.items(), _STYLES, strict=False):
        if curve := findings.curves.get(prefix + "reliability"):
            order = 2 if prefix else 3
            axes.plot(curve["x"], curve["y"], color=colour, marker=marker, markersize=4, label=label, zorder=order)
    axes.set(xlabel="Confidence", ylabel="Accuracy" if findings.class_names else "Accuracy near the object")
    _diagonal(axes, "Calibrated")
    _in_percent(axes)
    return "Below the diagonal, the probabilities are overconfident."


def _coverage(axes: Axes, findings: Findings) -> str:
    curve = findings.curves["coverage"]
    axes.plot(curve["x"], curve["y"], color=_BLUE, marker="o", markersize=3, label="Foreground voxels")
    axes.set(xlabel="Nominal coverage", ylabel="Observed coverage", xlim=(0, 1), ylim=(0, 1))
    _diagonal(axes, "Calibrated")
    _in_percent(axes)
    return "Central intervals of the predicted distribution. Below the diagonal, they hold too few true values."


def _guarantees(axes: Axes, findings: Findings) -> str:
    # One style for each kind of bound, so that many structures do not flood the legend.
    kinds: dict[str, list[str]] = {}
    for name in findings.curves:
        if name.startswith("bound_"):
            kinds.setdefault(names.without_structure(name.removeprefix("bound_"))[0], []).append(name)
    for (kind, members), (colour, marker, _) in zip(kinds.items(), cycle(_STYLES)):
        for name in members:
            curve, label = findings.curves[name], names.bound_name(kind) if name == members[0] else None
            axes.plot(curve["x"], curve["y"], color=colour, marker=marker, markersize=3.5, label=label)
    axes.set(xlabel="Allowed loss α", ylabel="Observed mean loss", xlim=(0, None))
    _diagonal(axes, "The promise")
    _in_percent(axes)
    return "The promise is to stay on or below the diagonal on average. Far below it, bounds are wider than needed."


def _left_out(axes: Axes, findings: Findings) -> str:
    kinds: dict[str, list[float]] = {}
    for promise in findings.promises:
        if promise.left_out is not None:
            kinds.setdefault(names.without_structure(promise.bound)[0], []).append(promise.left_out)
    axes.bar(list(kinds), [np.mean(losses) for losses in kinds.values()], width=0.6, color=_BLUE, label="Mean loss")
    axes.axhline(findings.metrics["alpha"], color=_GREY, linewidth=1, linestyle=(0, (4, 3)), label="Allowed loss α")
    axes.set(xlabel="Bound", ylabel="Loss", xlim=(-0.8, len(kinds) - 0.2))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return "Each patient's loss at the threshold that the others give."


def _risk_coverage(axes: Axes, findings: Findings) -> str:
    styles = cycle(_STYLES[1:])
    for name, curve in findings.curves.items():
        if not name.startswith("risk_coverage_"):
            continue
        score = name.removeprefix("risk_coverage_")
        leading = {"expected_quality": (_BLUE, "", "-"), "best": ("black", "", "-")}
        colour, _, dashes = leading.get(score) or next(styles)
        width = {"expected_quality": 2.4, "best": 0.9}.get(score, 1.4)
        axes.plot(
            curve["x"], curve["y"], color=colour, linestyle=dashes, linewidth=width, label=names.score_name(score)
        )
    if (rate := names.finite(findings.metrics.get("failure_base_rate"))) is not None:
        axes.axhline(rate, color=_GREY, linewidth=1, linestyle=(0, (4, 3)), label="A random score")
    axes.set(xlabel="Cases kept, least doubted first", ylabel="Failures among them", xlim=(0, 1))
    _in_percent(axes)
    return "Lower is better: a good score leaves the failures until last."


def _cases(findings: Findings, *columns: str, decision: str | None = None) -> np.ndarray:
    """With several structures, those stand for the cases, as triage decides them."""
    if len(findings.structures or ()) > 1:
        return _units(findings, *(_OF_UNITS[column] for column in columns), decision=decision)
    return _numbers(findings.rows, columns, decision)


def _units(findings: Findings, *columns: str, decision: str | None = None) -> np.ndarray:
    units = (unit for row in findings.rows for unit in row.get(STRUCTURES, ()) if unit["decision"])
    return _numbers(
        (unit | {"expected_dice": 0} if unit.get("_finding") else unit for unit in units), columns, decision
    )


def _numbers(rows: Iterable[Row], columns: Sequence[str], decision: str | None) -> np.ndarray:
    rows = (row for row in rows if decision is None or row.get("decision") == decision)
    table = np.array([[names.finite(row.get(column)) for column in columns] for row in rows], dtype=float)
    table = table.reshape(-1, len(columns))
    return table[~np.isnan(table).any(1)]


def _mark_threshold(axes: Axes, findings: Findings) -> None:
    if (triage := findings.triage) and triage.accept_from is not None:
        axes.axvline(triage.accept_from, color="black", linewidth=1, label="Threshold")


def _quality(axes: Axes, findings: Findings) -> str:
    size, opacity = (16, 0.8) if len(_cases(findings, "expected_quality")) < 400 else (6, 0.45)
    for decision, label, colour, marker in (("accept", "Accepted", _BLUE, "o"), ("review", "To review", _ORANGE, "^")):
        if len(points := _cases(findings, "expected_quality", "quality", decision=decision)):
            expected, true = points.T
            axes.scatter(expected, true, s=size, color=colour, marker=marker, alpha=opacity, linewidths=0, label=label)
    _mark_threshold(axes, findings)
    if (level := findings.triage.rule.failure_threshold if findings.triage else None) is not None:
        axes.axhline(level, color=_VERMILION, linewidth=1, linestyle=":", label="Failure")
    axes.set(xlabel=f"Expected {findings.quality_name}", ylabel=f"True {findings.quality_name}")
    _diagonal(axes, "As expected")
    what = "structure; an implausible one stands at 0" if len(findings.structures or ()) > 1 else "case"
    return f"One point for each {what}." + ("" if level is None else " Those below the dotted line failed.")


def _bland_altman(axes: Axes, findings: Findings) -> str:
    accepted, reviewed = (_units(findings, "volume", "true_volume", decision=word) for word in ("accept", "review"))
    differences, size = [], 16 if len(accepted) + len(reviewed) < 400 else 6
    for volumes, label, colour, marker in ((accepted, "Accepted", _BLUE, "o"), (reviewed, "To review", _ORANGE, "^")):
        if len(volumes := volumes[volumes.sum(1) > 0]):
            differences.append(-np.diff(volumes)[:, 0] / volumes.mean(1))
            axes.scatter(
                volumes.mean(1),
                differences[-1],
                s=size,
                color=colour,
                marker=marker,
                alpha=0.7,
                linewidths=0,
                label=label,
            )
    mean, spread = (statistic(np.concatenate(differences)) for statistic in (np.mean, np.std))
    axes.axhline(mean, color="black", linewidth=1, label=f"Mean, {mean:+.0%}")
    for sign, label in ((-1, f"± 1.96 SD, {1.96 * spread:.0%}"), (1, "")):
        axes.axhline(mean + sign * 1.96 * spread, color=_GREY, linewidth=1, linestyle=(0, (4, 3)), label=label)
    unit = next((row["volume_unit"] for row in findings.rows if "volume_unit" in row), "").replace("mm3", "mm³")
    axes.set(xscale="log", xlabel=f"Mean of the two ({unit})", ylabel="Predicted − true (% of the mean)")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0, symbol=None))
    return "A Bland-Altman plot. Above zero the prediction is too large; ±200% is a structure that one side lacks."


def _share_right(axes: Axes, findings: Findings) -> str:
    cases = _cases(findings, "expected_quality", "quality")
    groups = np.array_split(cases[cases[:, 0].argsort()], np.clip(len(cases) // 20, 1, 10))
    expected, true = np.array([group.mean(0) for group in groups]).T
    axes.plot(expected, true, color=_BLUE, marker="o", markersize=4, label="Cases, in equal groups")
    _mark_threshold(axes, findings)
    axes.set(xlabel="Expected chance of being right", ylabel="Share of right answers")
    _diagonal(axes, "As expected")
    _in_percent(axes)
    return "Below the diagonal, answers are right less often than expected."


def _expected_quality(axes: Axes, findings: Findings) -> str:
    values = [_cases(findings, "expected_quality", decision=decision)[:, 0] for decision in ("accept", "review")]
    axes.hist(values, bins=24, stacked=True, color=[_BLUE, _ORANGE], label=["Accepted", "To review"], rwidth=0.9)
    _mark_threshold(axes, findings)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(
        xlabel=f"Expected {findings.quality_name}",
        ylabel=findings.triage.units.capitalize() if findings.triage else "Cases",
    )
    return "Estimated without labels. What meets the threshold still goes to review if anything else objects to it."
