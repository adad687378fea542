"""``monitor.json``, ``monitor.html``, and the curves in MLflow. It may run while the service does."""

import json
import logging
import math
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.files import file_digest, whole_file, writing
from uqmed.monitoring import arrivals_among
from uqmed.monitoring.stream import now
from uqmed.results import inferred_rows
from uqmed.results.earlier import EARLIER, free
from uqmed.results.records import ARRIVAL, AUDIT
from uqmed.service.corrections import Corrections, judged, write_table
from uqmed.service.monitor_page import figures, render_page
from uqmed.service.notes import AuditAlarm, Notes
from uqmed.service.status import Status
from uqmed.tracking import Tracker

logger = logging.getLogger(__name__)

STATUS_FILE, PAGE_FILE, RECALIBRATION = "monitor.json", "monitor.html", "audited"
_COLUMNS = ("case_id", "patient_id", "status", "decision", "folder", "model", "audit", ARRIVAL, AUDIT)
_POINTS_A_CURVE = 100


def assess_folder(output_dir: Path, corrections_dir: Path | None) -> tuple[Status, list[str]]:
    """Also gives what is wrong with the corrections. An audit's alarm is left for the service to find."""
    rows = {row["case_id"]: {name: row[name] for name in _COLUMNS if name in row} for row in inferred_rows(output_dir)}
    if not rows:
        raise InputError(f"{output_dir} holds no results yet. Give the --output_dir of uqmed serve, or of infer.")
    notes, corrections = Notes(output_dir), Corrections()
    if corrections_dir:
        drawn = {name: AUDIT in row and row["status"] == "ok" for name, row in rows.items()}
        corrections = Corrections.find(corrections_dir, drawn)
        judged(output_dir, rows, corrections).write(notes.audits_file)
    status = Status(
        model=next(iter(rows.values()))["model"],
        rows=arrivals_among(rows.values()),
        counts=Counter(row["decision"] if row["status"] == "ok" else "error" for row in rows.values()),
        audits=notes.audits,
        volunteered=corrections.volunteered,
        unusable=len(corrections.problems),
    )
    if notes.audit_alarm is None and (since := status.broken_since):
        AuditAlarm(time=now(), arrivals=status.arrivals[-1]["number"], since=since).write(notes.alarm_file)
    return replace(status, audit_alarm=notes.audit_alarm), corrections.problems


def publish(status: Status, output_dir: Path, tracker: Tracker) -> None:
    """The files come first, so that they do not wait for a server."""
    _list_for_recalibration(status, output_dir)
    plots, content = figures(status), status.as_json()
    with whole_file(output_dir / STATUS_FILE) as partial:
        partial.write_text(json.dumps(content | {"time": now()}, indent=1) + "\n", encoding="utf-8")
    with whole_file(output_dir / PAGE_FILE) as partial:
        partial.write_bytes(render_page(status, plots))
    with tracker:
        tracker.log_settings({"digest": status.model})
        _log_curves(status, tracker)
        numbers = {name: content[name] for name in ("drift_alarm", "audit_alarm", "patients")}
        numbers |= {f"upper_bound_{name}": promise.upper_bound for name, promise in status.promises.items()}
        tracker.log_metrics({f"monitor/{name}": value for name, value in numbers.items()})
        for name in (STATUS_FILE, PAGE_FILE):
            tracker.log_file(output_dir / name, private=True)
        with writing(output_dir), tempfile.TemporaryDirectory(prefix=".figures-", dir=output_dir) as folder:
            for plot in plots:
                (path := Path(folder, f"{plot.name}.png")).write_bytes(plot.png)
                tracker.log_file(path, private=False)


def _list_for_recalibration(status: Status, output_dir: Path) -> None:
    """A table that someone has edited is kept."""
    table = output_dir / RECALIBRATION / "dataset.csv"
    written = table.with_name(".as_written")
    with writing(table):
        if table.exists() and not (written.exists() and written.read_text() == file_digest(table)):
            table.rename(kept := free(output_dir / EARLIER / RECALIBRATION / table.name))
            logger.warning("%s is written anew. The one with your changes is kept as %s.", table, kept)
        table.unlink(missing_ok=True)
        if rows := status.to_recalibrate:
            write_table(table.parent, output_dir, rows, {name: one.label for name, one in status.audits.cases.items()})
            written.write_text(file_digest(table))


def _log_curves(status: Status, tracker: Tracker) -> None:
    """The step is the patient's number."""
    accepted = np.cumsum([row["decision"] == "accept" for row in status.rows]) / np.arange(1, len(status.rows) + 1)
    of_all = {"drift_log10_evidence": status.drift_evidence / math.log(10), "accepted_share": accepted}
    of_audits = {"audit_log10_evidence": status.audit_evidence / math.log(10)} if status.promises else {}
    for name, promise in status.promises.items():
        with np.errstate(invalid="ignore"):
            of_audits[f"loss_{name}"] = np.nancumsum(promise.losses) / np.isfinite(promise.losses).cumsum()
    for rows, curves in ((status.rows, of_all), (status.counted, of_audits)):
        for index in np.unique(np.linspace(0, len(rows) - 1, min(len(rows), _POINTS_A_CURVE)).round().astype(int)):
            values = {f"monitor/{name}": curve[index] for name, curve in curves.items()}
            tracker.log_metrics(values, step=rows[index][ARRIVAL]["number"])
