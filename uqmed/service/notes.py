"""What ``serve`` and ``monitor`` leave for each other. It belongs to one model, and is set aside with its results."""

from pathlib import Path
from typing import Any

from pydantic import JsonValue

from uqmed.errors import InputError
from uqmed.model import UncertaintyModel
from uqmed.results import private_folder
from uqmed.stored import Record, StoredFile
from uqmed.workflow.job import Job
from uqmed.workflow.opening import open_job


class Served(StoredFile):
    bundle: str
    overlays: list[str]
    settings: dict[str, JsonValue]
    inode: int  # of the notes' folder, by which a copy is known


class Promised(Record):
    sentence: str
    allowed: float  # the mean loss


class Judged(Record):
    label: str  # the cell of a table
    content: str  # a digest of the correction
    losses: dict[str, float]  # by promise


class Audits(StoredFile):
    promises: dict[str, Promised] = {}  # noqa: RUF012 (pydantic copies it)
    cases: dict[str, Judged] = {}  # noqa: RUF012


class AuditAlarm(StoredFile):
    time: str
    arrivals: int  # the patients until it was raised
    since: int  # the patient from whom the losses were probably too high


class Notes:
    def __init__(self, output_dir: Path) -> None:
        self._output_dir = output_dir
        self.folder = private_folder(output_dir, "monitoring", of_model=True)
        self.audits_file, self.alarm_file = self.folder / "audits.json", self.folder / "audit_alarm.json"

    def note_service(self, model: UncertaintyModel, bundle: str, overlays: list[str], settings: dict[str, Any]) -> None:
        """With a copy of the model, as an audit judges this one, whatever becomes of its folder."""
        if not (note := self.folder / "served.json").exists():
            model.stored().write(self.folder / "model")
        Served(bundle=bundle, overlays=overlays, settings=settings, inode=self.folder.stat().st_ino).write(note)

    def served_job(self) -> Job:
        served = Served.read(self.folder / "served.json")
        if served.inode != self.folder.stat().st_ino:  # a bundle is code, and a folder from elsewhere must run none
            raise InputError(
                f"{self._output_dir} is a copy, and uqmed runs no bundle that a copy names. "
                "Start uqmed serve on it once."
            )
        places = {"ckpt_dir": str(self.folder / "model"), "output_dir": str(self._output_dir)}
        return open_job(served.bundle, "infer", served.overlays, **served.settings | places)

    @property
    def audits(self) -> Audits:
        return Audits.read(self.audits_file) if self.audits_file.exists() else Audits()

    @property
    def audit_alarm(self) -> AuditAlarm | None:
        return AuditAlarm.read(self.alarm_file) if self.alarm_file.exists() else None
