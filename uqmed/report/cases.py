"""The table of cases, which the browser sorts, filters and shows a page at a time."""

import math
from typing import Any, NamedTuple

from uqmed.model.assessment import Row
from uqmed.report import names
from uqmed.structures.rows import STRUCTURES, urgency
from uqmed.summary import Findings

Cell = str | float | None


class Column(NamedTuple):
    key: str
    title: str
    kind: str  # "text", "classes", "number", "share" or "decision"


def decision(row: Row) -> str:
    return "error" if row.get("status") == "error" else str(row.get("decision") or "review")


def reason(row: Row) -> str:
    return _text(row.get("message" if decision(row) == "error" else "reason")) or ""


def is_several(findings: Findings) -> bool:
    return len(findings.structures or ()) > 1


def worst_expected(row: Row) -> float:
    """The case's expected quality, or that of the worst of its structures. The lower, the more urgent."""
    expected, units = names.finite(row.get("expected_quality")), row.get(STRUCTURES, ())
    if len(units) < 2:
        return -math.inf if expected is None else expected
    findings = sum(bool(unit.get("_finding")) for unit in units)
    return -findings if findings else min(map(urgency, units))[1]


def by_urgency(findings: Findings) -> list[Row]:
    """The cases to review, then those that could not be run, then the accepted; the worst first in each."""

    def place(row: Row) -> tuple[int, float, float]:
        expected = names.finite(row.get("expected_quality"))
        return {"review": 0, "error": 1}.get(decision(row), 2), worst_expected(row), expected or 0.0

    return sorted(findings.rows, key=place)


def _with_counts(row: Row) -> Row:
    """For a case of several structures, which does not fail as a whole."""
    units = row.get(STRUCTURES, ())
    counts = {"to_review": sum(unit["decision"] == "review" for unit in units)} if units else {}
    return row | counts | ({"failures": sum(unit.get("failed", 0) for unit in units)} if "failed" in row else {})


def columns(findings: Findings) -> list[Column]:
    """The useful columns that any case has a value in."""
    several, rows, quality = is_several(findings), findings.rows, findings.quality_name
    if several:
        rows, quality = [_with_counts(row) for row in rows], f"{quality}, mean"
    filled = dict.fromkeys(key for row in rows for key, cell in row.items() if cell is not None)
    wanted = [Column("case_id", "Case", "text")]
    if any(row.get("patient_id") != row["case_id"] for row in rows):
        wanted.append(Column("patient_id", "Patient", "text"))
    if len({row.get("site") for row in rows}) > 1:
        wanted.append(Column("site", "Site", "text"))
    wanted += [
        Column("decision", "Decision", "decision"),
        Column("to_review", "Structures to review", "number"),
        Column("failures", "Failed", "number"),
        Column("predicted_class", "Answer", "classes"),
        Column("class_set", "Set", "classes"),
        Column("true_class", "Truth", "classes"),
        Column("expected_quality", f"Expected {quality}", "number"),
        *([] if findings.class_names else [Column("quality", f"True {quality}", "number")]),
        Column("shift_p", "Shift p", "number"),
        *([] if several else [Column("uncertainty", "Uncertainty", "number")]),
        Column("volume", "Volume", "number"),
    ]
    wanted += [
        Column(f"loss_{kind}", f"Outside {names.bound_name(kind).lower()}", "share") for kind in ("interval", "outer")
    ]
    return [column for column in wanted if column.key in filled or column.key in ("case_id", "decision")]


def table(findings: Findings) -> dict[str, Any]:
    """As JSON's types, the most urgent case first."""
    shown, rows = columns(findings), by_urgency(findings)
    return {
        "columns": [column._asdict() for column in shown],
        "rows": [
            {
                "cells": [_cell(row, column) for column in shown],
                "ranges": {index: words for index, column in enumerate(shown) if (words := _range(row, column.key))},
                "decision": decision(row),
                "failed": bool(names.finite(row.get("failed"))),
                "reason": reason(row),
                "unit": str(row.get("volume_unit") or "").replace("mm3", "mm³"),
            }
            for row in (map(_with_counts, rows) if is_several(findings) else rows)
        ],
    }


def _cell(row: Row, column: Column) -> Cell:
    if column.kind == "decision":
        return decision(row)
    if column.kind == "classes" and row.get(column.key) == "":
        return "none"
    if column.kind in ("text", "classes"):
        return _text(row.get(column.key))
    value = names.finite(row.get(column.key))
    return None if value is None else float(f"{value:.6g}")


def _text(cell: Cell) -> str | None:
    return None if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell)


def _range(row: Row, key: str) -> str:
    """What follows a volume: its unit, which may differ between cases, and its range."""
    if not key.startswith("volume") or names.finite(row.get(key)) is None:
        return ""
    low, high = (names.finite(row.get(f"{key}_{end}")) for end in ("lower", "upper"))
    unit = (_text(row.get("volume_unit")) or "").replace("mm3", "mm³")
    return unit if low is None or high is None else f"{unit} ({names.number(low)} to {names.number(high)})"
