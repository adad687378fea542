"""A segmentation's cases × structures, and the tables about its structures."""

from typing import Any

from uqmed.report import cases, names
from uqmed.report.tables import Figure, Table
from uqmed.structures.colours import colour_of
from uqmed.structures.rows import STRUCTURES, Row, urgency
from uqmed.summary import Findings

_NUMBERS = (
    "expected_dice",
    "dice_lower",
    "dice",
    "volume",
    "volume_lower",
    "volume_upper",
    "margin_in_mm",
    "margin_out_mm",
)
_COUNTS = {
    "found": "Found",
    "missing": "Missing",
    "not_found": "Not found",
    "overlooked": "Not found, but true",
    "unannotated": "Unannotated",
}
_MEANS = {
    "triage_accepted_share": "Accepted",
    "expected_dice": "Expected Dice",
    "dice": "Dice",
    "surface_dice": "Surface Dice",
    "hd95_mm": "HD95",
}
_LESIONS = {
    "lesions_keep": "Kept",
    "lesions_keep_false": "false among them",
    "lesions_doubt": "Doubted",
    "lesions_doubt_false": "false among them",
    "lesions_missed": "Missed",
}


def is_several(findings: Findings) -> bool:
    return len(findings.structures or ()) > 1


def data(findings: Findings, rows: list[Row]) -> dict[str, Any]:
    """For the browser. Each unit is a list: its state, the place of its reason, and its numbers."""
    structures, reasons = findings.structures, dict[str, int]()
    if structures is None:
        return {"structures": [], "judged": [], "units": [], "reasons": [], "numbers": []}

    def cell(unit: Row) -> list[Any]:
        state = "finding" if unit.get("_finding") else unit["decision"] or "none"
        reason = reasons.setdefault(unit["reason"] if unit["decision"] == "review" else "", len(reasons))
        numbers = (names.finite(unit.get(name)) for name in _NUMBERS)
        return [
            state,
            reason,
            unit.get("failed", 0),
            *(None if one is None else float(f"{one:.4g}") for one in numbers),
        ]

    cells = [{unit["_index"]: cell(unit) for unit in row.get(STRUCTURES, ())} for row in rows]
    named = [
        {"name": name, "colour": "rgb({},{},{})".format(*colour_of(index))}
        for index, name in enumerate(structures.names)
    ]
    return {
        "structures": named,
        "judged": structures.judged,
        "units": cells,
        "reasons": list(reasons),
        "numbers": _NUMBERS,
    }


def units(findings: Findings) -> list[Row]:
    """Those that have a decision."""
    return [unit for row in findings.rows for unit in row.get(STRUCTURES, ()) if unit["decision"]]


def worst(rows: list[Row], most: int) -> list[tuple[int, Row]]:
    """The structures to review, each with its case's place in ``rows``."""
    pairs = [
        (place, unit)
        for place, row in enumerate(rows)
        if cases.decision(row) == "review"
        for unit in row.get(STRUCTURES, ())
    ]
    return sorted((pair for pair in pairs if pair[1]["decision"] == "review"), key=lambda pair: urgency(pair[1]))[:most]


def structure_table(findings: Findings) -> Table | None:
    losses = {
        f"loss_{kind}": f"Loss: {names.bound_name(kind).lower()}" for kind in ("dice", "volume", "margin", "outer")
    }
    counts = {
        key: title for key, title in _COUNTS.items() if any(own.get(key) for own in findings.by_structure.values())
    }
    return _table(findings, counts | _MEANS | losses) if is_several(findings) or "unannotated" in counts else None


def lesion_table(findings: Findings) -> Table | None:
    return _table(findings, _LESIONS)


def _table(findings: Findings, titles: dict[str, str]) -> Table | None:
    keys = [key for key in titles if any(key in own for own in findings.by_structure.values())]
    rows = [
        (name, [Figure(key, "", names.metric_value(key, own.get(key))) for key in keys])
        for name, own in findings.by_structure.items()
        if own.keys() & keys
    ]
    return Table("Structure", [titles[key] for key in keys], rows) if rows else None
