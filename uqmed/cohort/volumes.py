"""The volumes in two output folders, as one table in which each patient is either labelled or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from uqmed.data.pseudonyms import Pseudonyms, is_pseudonym
from uqmed.data.table import read_table
from uqmed.errors import InputError, listed
from uqmed.io.scan import Limits

_NUMBERS = ("volume", "true_volume", "truncated")
_OF_CASES = ("case_id", "patient_id", "status", "guarantee", "volume_unit", "listed_as")


@dataclass(frozen=True)
class Volumes:
    """``units`` has a row for each case and structure. ``person`` is the same for a patient in both folders."""

    units: pd.DataFrame
    unit: str
    model: str
    failed: int  # the cases that have no prediction
    ungrouped: int


def read_volumes(cohort: Path, labelled: Path, by: str | None = None, table: Path | None = None) -> Volumes:
    """``by`` is the column that names the groups: of ``table``, or else of each folder's own ``cases.csv``."""
    if table and not by:
        raise InputError("--table gives the groups. Name their column with --by.")
    is_one = cohort.resolve() == labelled.resolve()
    parts = [_read(cohort, "", None if table else by, is_one)]
    prefix = "evaluation_" if (labelled / "evaluation_cases.csv").exists() else ""
    parts.append(_read(labelled, prefix, None if table else by, is_one))
    if parts[1]["true_volume"].isna().all():
        raise InputError(f"{labelled} holds no true volumes. Give --labelled the output folder of the stage evaluate.")
    parts[0]["true_volume"] = float("nan")
    units = pd.concat([part.assign(is_labelled=bool(number)) for number, part in enumerate(parts)], ignore_index=True)
    if len(models := units["model"].dropna().unique()) > 1:
        raise InputError(
            f"The results are of different models or calibrations ({listed(models)}), so the errors of one say "
            "nothing of the other. Run evaluate and infer with the same --ckpt_dir."
        )
    if len(measures := set(units["volume_unit"].dropna()) - {""}) > 1:
        raise InputError("Some volumes are in mm³ and some in pixels, so they have no mean. Keep the two kinds apart.")
    if table and by:
        units["group"] = _groups(units, table, by)
    spellings = units["group"].groupby(units["group"].str.normalize("NFKC").str.casefold())
    units["group"] = spellings.transform(lambda names: names.mode()[0])
    failed = units["structure"].isna()
    ungrouped = units[~failed & (units["group"] == "")].drop_duplicates(["person", "case_id"]) if by else ()
    units = units[~failed & (~units["is_labelled"] | units["true_volume"].notna())]
    # A labelled patient who is in the cohort too counts once, in each structure that is annotated.
    units = units[units["is_labelled"] == units.groupby(["person", "structure"])["is_labelled"].transform("any")]
    return Volumes(units, "".join(measures), "".join(models), int(failed.sum()), len(ungrouped))


def _read(folder: Path, prefix: str, by: str | None, is_one: bool) -> pd.DataFrame:
    """A case that failed has one row, without a structure."""
    if not (folder / f"{prefix}structures.csv").exists():
        raise InputError(f"{folder} holds no {prefix}structures.csv. Give the output folder of a segmentation.")
    cases = _csv(folder / f"{prefix}cases.csv", "case_id", "patient_id", "status")
    if by and by not in cases:
        raise InputError(
            f"{folder / f'{prefix}cases.csv'} has no column {by!r}. Give a table that has it, beside patient_id or "
            "case_id, with --table."
        )
    groups = cases[by].str.strip() if by else ""
    cases = cases.reindex(columns=_OF_CASES, fill_value="").assign(group=groups)
    path = folder / f"{prefix}structures.csv"
    units = _csv(path, "case_id", "structure", "volume", "model").rename(columns={"status": "presence"})
    units = units.reindex(columns=["case_id", "structure", "presence", "model", *_NUMBERS])
    try:
        units[list(_NUMBERS)] = units[list(_NUMBERS)].replace("", None).astype(float)
    except ValueError as error:
        raise InputError(f"{path} has text in place of a number ({error}). Restore the file.") from None
    if cases["case_id"].duplicated().any() or units.duplicated(["case_id", "structure"]).any():
        raise InputError(f"A row stands twice in {path} or in the table of its cases. Remove the copy.")
    units = units[units["case_id"].isin(cases["case_id"][cases["status"] == "ok"]) & units["volume"].notna()]
    names = cases["listed_as"].where(cases["listed_as"] != "", cases["case_id"])
    _require_each_once(cases.assign(name=names)[cases["status"] == "ok"], folder / f"{prefix}cases.csv")
    cases["person"] = _unambiguous(cases["patient_id"], folder, Pseudonyms(folder / "pseudonyms.json").patient_ids)
    cases["name"] = names.map(_bare) if is_one else _unambiguous(names, folder, {})
    return cases.merge(units, how="left", on="case_id")


def _require_each_once(cases: pd.DataFrame, path: Path) -> None:
    """Rows accumulate, so a case that was predicted anew has two. Only its own patient id tells a namesake from it."""
    has_no_patient = (cases["patient_id"] == cases["case_id"]) & cases.duplicated("name")
    if len(repeated := cases["name"][has_no_patient | cases.duplicated(["name", "patient_id"])].unique()):
        raise InputError(
            f"{path} has several rows for {listed(repeated, most=3)}, as after new predictions, and each would count. "
            "Judge the cases again, into a new output folder. If they are different patients, give each a "
            "patient_id in that table."
        )


def _csv(path: Path, *needed: str) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding_errors="replace").fillna("")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from None
    if lacking := [name for name in needed if name not in table]:
        raise InputError(f"{path} has no column {lacking[0]!r}. Save it with commas and all its columns.")
    return table[(table != "").any(axis=1)]


def _unambiguous(ids: pd.Series, folder: Path, identifiers: Mapping[str, str]) -> pd.Series:
    """A pseudonym means someone else in another folder."""
    place = folder.resolve()
    return ids.map(lambda name: _bare(identifiers.get(name, f"{place}/{name}") if is_pseudonym(name) else name))


def _bare(name: str) -> str:
    """Without the mark that keeps it text in a spreadsheet, or the ending that nnU-Net gives an image's file."""
    return name.removeprefix("'").removesuffix("_0000")


def _groups(units: pd.DataFrame, path: Path, by: str) -> pd.Series:
    """By case where the table's ``case_id`` fits, as a patient's cases may be in different groups."""
    table = read_table(path, Limits(), by)
    if table.problems:
        raise InputError(table.problems[0])
    for column, names in (("case_id", units["name"]), ("patient_id", units["person"])):
        groups: dict[str, str] = {}
        rows = [row for row in table.rows if row.cells.get(column) and row.cells[table.further]]
        if not names.isin({_bare(row.cells[column]) for row in rows}).any():
            continue
        for row in rows:
            if groups.setdefault(_bare(row.cells[column]), group := row.cells[table.further]) != group:
                raise InputError(
                    f"Line {row.line} of {path} puts a {column} into a second group. Correct it, or give each "
                    "case a row with its case_id."
                )
        if not names[units["is_labelled"]].isin(groups).any():
            raise InputError(f"{path} gives no labelled patient a value in {by!r}. List them there too.")
        return names.map(groups).fillna("")
    raise InputError(f"No case_id or patient_id in {path} is among the results, with a value in {by!r}.")
