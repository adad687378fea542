"""A case's row holds the rows of its structures and of its lesions, and what objects to it objects to them all."""

from typing import Any

Row = dict[str, Any]

STRUCTURES, LESIONS = "_structures", "_lesions"


def visible(row: Row) -> Row:
    """A column whose name starts with ``_`` is for uqmed itself."""
    return {name: value for name, value in row.items() if not name.startswith("_")}


def urgency(unit: Row) -> tuple[bool, float]:
    """Sorts the structures to review first. One that is missing or implausible has no expected Dice, and leads."""
    expected = unit.get("expected_dice")
    return unit["decision"] != "review", expected if expected is not None else -1.0 if unit.get("_finding") else 2.0


def objected(row: Row, cause: str) -> Row:
    """The row of a case or a structure, sent to review."""
    if not row["decision"]:  # a structure that was neither found nor expected
        return row
    reason = f"{cause} {row['reason']}".strip() if row["decision"] == "review" else cause
    changes: Row = {"decision": "review", "reason": reason}
    if STRUCTURES in row:
        changes[STRUCTURES] = [objected(unit, cause) for unit in row[STRUCTURES]]
    if LESIONS in row:
        changes[LESIONS] = [one | {"decision": one["decision"] and "doubt"} for one in row[LESIONS]]
    return row | changes
