"""A segmentation's cases × structures, and the tables about its structures."""

from typing import Any

from uqmed.report import cases, names
from uqmed.report.tables import Figure, Table
from uqmed.structures.colours import colour_of
from uqmed.structures.rows import LESIONS, STRUCTURES, Row, urgency
from uqmed.summary import Findings

_NUMBERS = (
    *("expected_dice", "usual_dice", "dice_lower", "dice"),
    *("volume", "volume_lower", "volume_upper", "true_volume", "margin_in_mm", "margin_out_mm"),
)
_LOSSES = {
    "loss_dice": "Dice below its bound",
    "loss_volume": "Volume out of range",
    "loss_margin": "Outline past margins",
    "loss_outer": "Outside outer mask",
}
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
    "dice": "True Dice",
    "surface_dice": "Surface Dice",
    "hd95_mm": "HD95",
}
_LESIONS = {
    "lesions_keep": "Kept",
    "lesions_keep_false": "Kept, but false",
    "lesions_doubt": "Doubted",
    "lesions_doubt_false": "Doubted, and false",
    "lesions_missed": "Missed",
}


def data(findings: Findings, rows: list[Row]) -> dict[str, Any]:
    """For the browser. Each unit is a list: its state, the places of its reason and its promise, and its numbers."""
    structures, texts = findings.structures, dict[str, int]()

    def cell(unit: Row, row: Row) -> list[Any]:
        state = "finding" if unit.get("_finding") else unit["decision"] or "none"
        reason = unit["reason"] if unit["decision"] == "review" else ""
        promise = "void" if row.get("guarantee") == "void" else unit.get("promise", "")
        places = [texts.setdefault(text, len(texts)) for text in (reason, promise)]
        return [state, *places, unit.get("failed", 0), *(_rounded(unit.get(name)) for name in _NUMBERS)]

    named = enumerate(structures.names if structures else ())
    return {
        "structures": [{"name": name, "colour": "#{:02x}{:02x}{:02x}".format(*colour_of(at))} for at, name in named],
        "judged": structures.judged if structures else [],
        "units": [{unit["_index"]: cell(unit, row) for unit in row.get(STRUCTURES, ())} for row in rows],
        "lesions": {at: [_lesion(one) for one in row[LESIONS]] for at, row in enumerate(rows) if row.get(LESIONS)},
        "texts": list(texts),
        "numbers": _NUMBERS,
    }


def _lesion(lesion: Row) -> Row:
    words = {name: lesion.get(name) for name in ("structure", "lesion", "status", "decision", "is_true")}
    place = [round(lesion[name]) for name in ("x_mm", "y_mm", "z_mm") if name in lesion]
    return words | {"place": place} | {name: _rounded(lesion[name]) for name in ("chance", "volume")}


def _rounded(value: object) -> float | None:
    known = names.finite(value)
    return None if known is None else round(known) if known >= 1000 or known.is_integer() else float(f"{known:.4g}")


def units(findings: Findings) -> list[Row]:
    """Those that have a decision."""
    return [unit for row in findings.rows for unit in row.get(STRUCTURES, ()) if unit["decision"]]


def failures(findings: Findings) -> list[Row]:
    return [unit for row in findings.rows for unit in row.get(STRUCTURES, ()) if unit.get("failed")]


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
    counts = {
        key: title for key, title in _COUNTS.items() if any(own.get(key) for own in findings.by_structure.values())
    }
    return (
        _table(findings, counts | _MEANS | _LOSSES) if cases.is_several(findings) or "unannotated" in counts else None
    )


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
