"""Judging audited cases by their corrections, as ``evaluate`` would."""

import csv
import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from uqmed.data import Case, Pseudonyms, find_cases
from uqmed.data.identity import content_digest
from uqmed.data.naming import find_naming
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.data.search import Search
from uqmed.data.text_files import read_text
from uqmed.datasets.cases import CaseSet, Unreadable, failure_text
from uqmed.errors import InputError
from uqmed.files import whole_file, writing
from uqmed.handlers.recorder import model_digest
from uqmed.io import Limits, open_labels
from uqmed.io.formats import is_plain, stem
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import assess
from uqmed.results.ids import folder_name
from uqmed.results.records import ARRIVAL, AUDIT
from uqmed.service.notes import Audits, Judged, Notes, Promised
from uqmed.structures import Structures
from uqmed.structures.rows import STRUCTURES, Row
from uqmed.summary import promises

TRIAGE = "triage"
_TOO_MANY_TO_BE_UNCHANGED = 3


@dataclass
class Corrections:
    """A folder with a file or a folder for each case, named by its id."""

    of_audited: dict[str, Path] = field(default_factory=dict)
    naming: Structures | None = None
    volunteered: int = 0  # of cases that were not drawn
    problems: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, folder: Path, audited: Mapping[str, bool]) -> "Corrections":
        """``audited`` says of every case whether it was drawn."""
        if not folder.is_dir():
            raise InputError(f"--corrections {folder} is no folder. Give the one that holds the corrected labels.")
        search, ids = Search(folder, False, Limits(), Pseudonyms()), {folder_name(name): name for name in audited}
        found, paths = cls(naming=find_naming([folder], search)), defaultdict(list)
        # Where the cases have pseudonyms, a file that is named otherwise may well be named after its patient.
        hides_names = any(map(is_pseudonym, audited)) or search.holds_dicom(folder)
        for number, entry in enumerate(search.entries(folder), start=1):
            path = Path(entry.path)
            if not (path.is_dir() or is_plain(path) or path.suffix.lower() in (".dcm", ".txt")):
                continue
            if case_id := ids.get(path.name if path.is_dir() else stem(path)):
                paths[case_id].append(path)
            else:
                name = f"Entry {number} (by name) of the corrections" if hides_names else path.name
                found.problems.append(f"{name} is named after no case in cases.csv. Name it by its case_id.")
        for case_id, own in paths.items():
            if len(own) > 1:
                found.problems.append(f"Case {case_id} has {len(own)} corrections. Keep one.")
            elif audited[case_id]:
                found.of_audited[case_id] = _label_in(own[0])
            else:
                found.volunteered += 1
        return found


def _label_in(path: Path) -> Path:
    """A copy of the case's folder holds other maps too."""
    return next((file for name in ("label", "prediction") for file in sorted(path.glob(f"{name}.*"))), path)


@torch.no_grad()
def judged(output_dir: Path, rows: Mapping[str, Row], corrections: Corrections) -> Audits:
    """The audits so far, with those whose correction is new or changed. It adds to ``corrections.problems``."""
    notes = Notes(output_dir)
    audits, contents = notes.audits, {name: content_digest(path) for name, path in corrections.of_audited.items()}
    new = [name for name in contents if name not in audits.cases or audits.cases[name].content != contents[name]]
    cases = {
        name: one.model_copy(update={"label": _cell(corrections.of_audited[name])}) if name in contents else one
        for name, one in audits.cases.items()
        if name not in new
    }
    if not new:
        return Audits(promises=audits.promises, cases=cases)
    job = notes.served_job()
    model, reader = job.ready_model(), job.get("evaluator").dataset.reader
    if model_digest(model) != rows[new[0]]["model"]:
        raise InputError(f"The bundle no longer builds the model that gave the results in {output_dir}. Restore it.")
    promised, copies = _promised(model), 0
    for name in new:
        try:
            label = _cell(corrections.of_audited[name])
            with writing(notes.folder), tempfile.TemporaryDirectory(dir=notes.folder) as folder:
                table = write_table(Path(folder), output_dir, [rows[name]], {name: label})
                (case,) = find_cases(table, labelled=True, limits=job.limits).cases
            case = _with_naming(case, corrections.naming, model.task.structures, job.limits)
            if isinstance(sample := CaseSet([case], reader)[0], Unreadable):
                raise InputError(sample.message)
            # A doubt about the correction's file must not turn a case that was accepted into one that was not.
            row = assess(model, replace(sample, doubts=())).row
            copies += {unit["dice"] for unit in row.get(STRUCTURES, ()) if "dice" in unit} == {1}
            cases[name] = Judged(label=label, content=contents[name], losses=_losses(model, row, promised))
        except Exception as error:
            corrections.problems.append(f"The correction of {name} cannot be used. {job.scrub(failure_text(error))}")
    if copies >= max(len(new), len(contents) / 2, _TOO_MANY_TO_BE_UNCHANGED):
        raise InputError(
            "Every new correction equals its prediction, so the audit would find no fault. Give the true labels."
        )
    return Audits(promises=promised, cases=audits.cases | cases)


def _with_naming(case: Case, naming: Structures | None, structures: Structures | None, limits: Limits) -> Case:
    """``naming`` is that of the corrections. The table to recalibrate on has one for both them and the predictions."""
    if case.problem or not (structures and structures.is_named):
        return case
    used = case.naming or structures

    def values(names: Structures) -> dict[str, tuple[int, ...]]:
        places = {member.name: names.find(*member.names) for member in structures.members}
        return {name: names[place].values for name, place in places.items() if place is not None}

    is_other = used.has_values and values(naming or structures) != values(used)
    if is_other and not open_labels(case.labels[0], limits).is_named:
        raise InputError(
            "Its values may mean other structures than the prediction's. Number the corrections as the predictions "
            f"are, and say so in a labels.json among them: {json.dumps(values(used), ensure_ascii=False)}"
        )
    return replace(case, naming=naming, prediction_naming=used) if naming else case


def _cell(path: Path) -> str:
    """A class stands in a text file."""
    return read_text(path, Limits()).strip() if path.suffix.lower() == ".txt" else str(path)


def write_table(folder: Path, output_dir: Path, rows: Sequence[Row], labels: Mapping[str, str]) -> Path:
    """A data set of audited cases, with the copies of their inputs."""
    lines = [
        {"case_id": row["case_id"], "patient_id": row["patient_id"], "label": labels[row["case_id"]]}
        | {column: str(output_dir / row["folder"] / name) for column, name in row[AUDIT]["files"].items()}
        | row[AUDIT]["cells"]
        for row in sorted(rows, key=lambda row: row[ARRIVAL]["number"])
    ]
    with (
        whole_file(table := folder / "dataset.csv") as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(dict.fromkeys(column for line in lines for column in line)))
        writer.writeheader()
        writer.writerows(lines)
    if names := rows[-1][AUDIT]["labels"]:
        with whole_file(folder / "labels.json") as partial:
            partial.write_text(json.dumps(names, indent=1), encoding="utf-8")
    return table


def _promised(model: UncertaintyModel) -> dict[str, Promised]:
    if (thresholds := model.calibration.thresholds) is None:
        return {}
    found, guarantee, triage = {}, thresholds.guarantee, thresholds.triage
    if triage and triage.accept_from is not None:
        rate = triage.rule.failure_rate or triage.rule.escape_rate
        found[TRIAGE] = Promised(sentence=triage.sentence(model.task.quality_name), allowed=rate)
    allowed = 1 - guarantee.share if guarantee.form == "patient_share" else guarantee.alpha
    return found | {one.bound: Promised(sentence=one.sentence, allowed=allowed) for one in promises(model)}


def _losses(model: UncertaintyModel, row: Row, promised: Mapping[str, Promised]) -> dict[str, float]:
    """One patient's, whose mean each promise bounds. A promise that says nothing about this patient has none."""
    thresholds, found = model.calibration.thresholds, {}
    units = row[STRUCTURES] if len(model.task.structures or ()) > 1 else [row]
    for name in promised.keys() - {TRIAGE}:
        values = [value for unit in units if (value := unit.get(f"loss_{name}")) is not None and np.isfinite(value)]
        if values and thresholds:
            guarantee, mean = thresholds.guarantee, float(np.clip(np.mean(values), 0, 1))
            found[name] = float(mean > guarantee.alpha) if guarantee.form == "patient_share" else mean
    decided = [unit for unit in units if unit["decision"] and unit.get("failed") is not None]
    if TRIAGE in promised and decided and thresholds and thresholds.triage:
        # A rate among the accepted is kept exactly where this mean is, with the rate itself for each that is not.
        rest = thresholds.triage.rule.failure_rate or 0
        found[TRIAGE] = float(np.mean([unit["failed"] if unit["decision"] == "accept" else rest for unit in decided]))
    return found
