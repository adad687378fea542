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


def by_urgency(findings: Findings) -> list[Row]:
    """The cases to review, then those that could not be run, then the accepted; the worst first in each."""

    def place(row: Row) -> tuple[int, tuple[bool, float], float]:
        expected = names.finite(row.get("expected_quality"))
        worst = (
            min(map(urgency, row.get(STRUCTURES, ())), default=(False, 0.0))
            if len(findings.structures or ()) > 1
            else (False, 0.0)
        )
        return {"review": 0, "error": 1}.get(decision(row), 2), worst, -math.inf if expected is None else expected

    return sorted(findings.rows, key=place)


def columns(findings: Findings) -> list[Column]:
    """The useful columns that any case has a value in."""
    rows, quality = findings.rows, findings.quality_name
    filled = dict.fromkeys(key for row in rows for key, cell in row.items() if cell is not None)
    wanted = [Column("case_id", "Case", "text")]
    if any(row.get("patient_id") != row["case_id"] for row in rows):
        wanted.append(Column("patient_id", "Patient", "text"))
    if len({row.get("site") for row in rows}) > 1:
        wanted.append(Column("site", "Site", "text"))
    wanted += [
        Column("decision", "Decision", "decision"),
        Column("predicted_class", "Answer", "classes"),
        Column("class_set", "Set", "classes"),
        Column("true_class", "Truth", "classes"),
        Column("expected_quality", f"Expected {quality}", "number"),
        *([] if findings.class_names else [Column("quality", f"True {quality}", "number")]),
        Column("shift_p", "Shift p", "number"),
        Column("uncertainty", "Uncertainty", "number"),
    ]
    wanted.append(Column("volume", "Volume", "number"))
    wanted += [
        Column(f"loss_{kind}", f"Outside {names.bound_name(kind).lower()}", "share") for kind in ("interval", "outer")
    ]
    return [column for column in wanted if column.key in filled or column.key in ("case_id", "decision")]


def table(findings: Findings) -> dict[str, Any]:
    """As JSON's types, the most urgent case first."""
    shown = columns(findings)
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
            for row in by_urgency(findings)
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
