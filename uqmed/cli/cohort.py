"""``uqmed cohort``."""

import re
from pathlib import Path

import pandas as pd

from uqmed.cohort import cohort_table, read_volumes, write_cohort_table

_ROWS_SHOWN, _NOTES_SHOWN = 30, 8


def cohort(folder: Path, labelled: Path, by: str | None, groups: Path | None) -> None:
    volumes = read_volumes(folder, labelled, by, groups)
    path = write_cohort_table(table := cohort_table(volumes), folder)
    print(f"Mean volumes in {volumes.unit.replace('mm3', 'mm³')}, with 95% intervals:")
    shown = table[table["mean"].notna() | (table["minus"] == "")][:_ROWS_SHOWN]
    print(pd.DataFrame(map(_line, shown.to_dict("records"))).to_string(index=False))
    notes = dict.fromkeys(note for text in table["note"] for note in re.split(r"(?<=\.) ", text) if note)
    for note in list(notes)[:_NOTES_SHOWN]:
        print(note)
    print(f"{'All rows and notes' if len(table) > len(shown) or len(notes) > _NOTES_SHOWN else 'Table'}: {path}")


def _line(row: dict) -> dict[str, object]:
    def estimate(prefix: str) -> str:
        if pd.isna(row[f"{prefix}mean"]):
            return "none"
        return "{:,.0f} ({:,.0f} to {:,.0f})".format(*(row[prefix + name] for name in ("mean", "lower", "upper")))

    return {
        "structure": row["structure"],
        "group": " − ".join(filter(None, (row["group"], row["minus"]))) or "all",
        "patients": f"{row['labelled_patients']} + {row['unlabelled_patients']}",
        "corrected": estimate(""),
        "labels alone": estimate("labels_"),
        "predictions alone": f"{row['predicted_mean']:,.0f}",
    }
