"""The tables of metrics."""

from collections.abc import Iterable
from typing import NamedTuple

from uqmed.report import names
from uqmed.summary import Findings


class Figure(NamedTuple):
    """One metric, ready to print."""

    key: str
    name: str
    value: str
    interval: str = ""
    hint: str = ""


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[tuple[str, list[Figure]]]


def figure(findings: Findings, key: str) -> Figure:
    ends = findings.intervals.get(key)
    interval = " to ".join(names.metric_value(key, end) for end in ends) if ends else ""
    value = names.metric_value(key, findings.metrics.get(key))
    return Figure(key, names.metric_name(key), value, interval, names.metric_hint(key))


def figures(findings: Findings, keys: Iterable[str]) -> list[Figure]:
    return [figure(findings, key) for key in keys if key in findings.metrics]


def failure_tables(findings: Findings) -> list[Table]:
    """The scores, best first, above what a random and a perfect one would get."""
    found = []
    for prefix, title in (("", "Per case"), ("group_", "Per nodule")):
        own = (key.removeprefix(prefix) for key in findings.metrics if key.startswith(prefix))
        matches = (match for key in own if (match := names.FAILURE_METRIC.fullmatch(key)))
        auroc = {m["score"]: findings.metrics.get(f"{prefix}failure_{m['score']}_auroc") or 0.0 for m in matches}
        if not auroc:
            continue
        rows = [
            (
                names.score_name(score),
                [figure(findings, f"{prefix}failure_{score}_{m}") for m in names.FAILURE_MEASURES],
            )
            for score in sorted(auroc, key=auroc.__getitem__, reverse=True)
        ]
        rate, random, best = (
            findings.metrics.get(f"{prefix}failure_{key}") for key in ("base_rate", "aurc_random", "aurc_best")
        )
        for label, values in (("A random score", (0.5, rate, random)), ("A perfect score", (1, 1, best))):
            rows.append((label, [Figure("", "", names.number(value)) for value in values]))
        found.append(Table(title, list(names.FAILURE_MEASURES.values()), rows))
    return found


def class_table(findings: Findings) -> Table | None:
    """A classifier's classes as rows."""
    titles = {"cases": "Cases", "recall": "Recall", "auc": "AUC", "set_coverage": "In the set"}
    rows = [
        (name, [figure(findings, f"{key}_{index}") for key in titles])
        for index, name in enumerate(findings.class_names)
        if f"cases_{index}" in findings.metrics
    ]
    return Table("True class", list(titles.values()), rows) if rows else None


def shift_flags(findings: Findings) -> list[tuple[str, Figure]]:
    keys = (key for key in findings.metrics if key.startswith("shift_flagged"))
    return [(names.detector_name(key.removeprefix("shift_flagged").lstrip("_")), figure(findings, key)) for key in keys]


def site_table(findings: Findings) -> Table | None:
    """Sites as rows, with the metrics that tell whether the guarantees and triage hold at each."""
    if not findings.sites:
        return None
    known = dict.fromkeys(key for metrics in findings.sites.values() for key in metrics)
    losses = [key for key in known if key.startswith("loss_")]
    wanted = ["patients", "cases", *findings.headline[:3], *losses[:3]]
    wanted += ["triage_accepted_share", "triage_failure_rate", "shift_flagged"]
    keys = [key for key in dict.fromkeys(wanted) if key in known] or list(known)[:8]
    rows = [
        (site, [Figure(key, "", names.metric_value(key, metrics.get(key))) for key in keys])
        for site, metrics in findings.sites.items()
    ]
    return Table("Site", [names.metric_name(key) for key in keys], rows)


def all_metrics(findings: Findings) -> list[tuple[Figure, list[str]]]:
    """Each metric, with its value at each site."""
    keys = dict.fromkeys(key for metrics in (findings.metrics, *findings.sites.values()) for key in metrics)
    rows = [
        (figure(findings, key), [names.metric_value(key, metrics.get(key)) for metrics in findings.sites.values()])
        for key in keys
    ]
    return sorted(rows, key=lambda row: row[0].name.lower())
