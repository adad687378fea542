"""The service's life: from loading the model to a clean end."""

import logging
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any

from monai.utils import set_determinism

from uqmed.bundle_folders import BUNDLES
from uqmed.errors import InputError, counted
from uqmed.files import WriteError, writing
from uqmed.memory import return_free_memory
from uqmed.results import private_folder
from uqmed.service.inbox import Inbox
from uqmed.service.intake import Intake
from uqmed.service.ledger import Ledger
from uqmed.service.node import Node
from uqmed.service.outbox import Outbox
from uqmed.service.settings import ServiceSettings
from uqmed.service.sorting import RECEIVED, Folders
from uqmed.service.worker import Worker
from uqmed.workflow import Job
from uqmed.workflow.opening import open_job
from uqmed.workflow.unfinished import alone_in

logger = logging.getLogger(__name__)

_POLL = 0.05  # seconds
_SECONDS_A_METRIC = 900
_NOT_NOTED = ("output_dir", "ckpt_dir", "overwrite", "device", "tracking_uri", "experiment", "share_private")


class Service:
    """A bundle's model, which stays loaded and gives a row to each case that arrives in ``dataset_dir``.

    Example:
        >>> with Service("mri_t1_t2_bayescap", dataset_dir="inbox", output_dir="out").running() as service:
        ...     while True:
        ...         service.step()
    """

    def __init__(self, bundle: str, overlays: Sequence[str] = (), /, **given: Any) -> None:
        own = {name: given.pop(name) for name in ServiceSettings.model_fields if name in given}
        self.settings, self.stop = ServiceSettings(**own), Event()
        inbox, predictions = given.pop("dataset_dir", None), given.pop("prediction_dir", None)
        if given.get("split") or given.get("stages"):
            raise InputError("A service infers every case that arrives. Leave out --split and --stages.")
        self.job: Job = open_job(bundle, "infer", overlays, **given)  # which has no data, and so lists none
        self.folders = self._folders(inbox, predictions)
        root = self.job.configs.parent
        found = [str(Path(name).absolute()) if Path(name).is_file() else name for name in overlays]
        noted = {name: value for name, value in given.items() if name not in _NOT_NOTED}
        self._served = root.name if root.parent == BUNDLES else str(root), found, noted

    def _folders(self, inbox: str | None, predictions: str | None) -> Folders:
        is_stored, output = "predictions" in self.job.config, self.job.output_dir.resolve()
        if predictions and not is_stored:
            raise InputError("This bundle runs a network. For stored outputs, use the bundle stored_predictions.")
        if not (watched := inbox or predictions):
            raise InputError("Give the folder to watch with --dataset_dir.")
        first, second = (Path(name).expanduser().resolve() for name in (watched, predictions or watched))
        for folder in (first, second):
            if not folder.is_dir():
                raise InputError(f"{folder} is no folder. Make the folder that is to be watched, or correct its path.")
            if folder == output or folder.is_relative_to(output / "cases"):
                raise InputError(f"{folder} is where results go, and they would be taken for scans. Change output_dir.")
        if second in first.parents:
            raise InputError(f"{first} lies in --prediction_dir, so images would be taken for predictions. Move it.")
        if is_stored and self.settings.dicom_port and first == second:
            raise InputError("The node receives images. Give the folder of their predictions with --prediction_dir.")
        return Folders(first, second if is_stored else None, output)

    @contextmanager
    def running(self) -> Iterator["Service"]:
        job, settings, own = self.job, self.settings, private_folder(self.job.output_dir, "service", of_model=False)
        _silence_dicom_libraries()
        with alone_in(job.output_dir), job.scrubbed_log(), _database_errors(own), ExitStack() as parts:
            logger.info("Model: %s.", job.models.origin)
            set_determinism(job.settings.seed)
            self.worker = Worker(job, settings.audit_rate)
            self.worker.notes.note_service(self.worker.model, *self._served)
            with writing(own):
                own.mkdir(0o700, exist_ok=True)  # the ledger holds the inbox's paths, which may name patients
                (own / "attempts").mkdir(exist_ok=True)
            ledger = Ledger(own / "inbox.sqlite")
            parts.callback(ledger.close)
            parts.enter_context(job.tracker)
            self.inbox = Inbox(self.folders, ledger, settings.settle)
            outbox = Outbox(own / "outbox", job.output_dir, settings) if settings.destination else None
            node = Node(self.folders.inbox / RECEIVED, settings) if settings.dicom_port else None
            for part in (self.inbox, outbox, node):
                if part:
                    part.open()
                    parts.callback(part.close)
            self.intake = Intake(self.inbox, ledger, self.worker, outbox, settings, own / "attempts")
            self._logged, self._next_log, self._is_alarmed = 0, monotonic() + _SECONDS_A_METRIC, False
            self._has_worked = True
            self._announce()
            yield self
            self._log_counts()
            counts = self.intake.counts
            logger.info(
                "Stopped after %s: %d accepted, %d to review, %d with errors.",
                *(counted(counts.total(), "case"), counts["accept"], counts["review"], counts["error"]),
            )

    def _announce(self) -> None:
        job, settings = self.job, self.settings
        own = settings.model_dump(include={"settle", "series_complete_after", "audit_rate"})
        job.tracker.log_settings(
            {"bundle": job.configs.parent.name, "digest": self.worker.results.model, **own, **job.calibrated_settings}
        )
        if settings.dicom_port:
            address = settings.dicom_title, settings.dicom_host, settings.dicom_port, bool(settings.dicom_cert)
            logger.info("DICOM node %s at %s, port %d, %s TLS.", *address[:3], "with" if address[3] else "without")
        logger.info("Watching %s. Results go to %s.", " and ".join(map(str, self.folders.roots)), job.output_dir)

    def step(self) -> bool:
        """Take one delivery, or else wait a moment for one. Says whether there was one."""
        self.inbox.look()
        if delivery := self.inbox.next():
            self.intake.take(delivery, self.stop)
            self._has_worked = True
        else:
            if self._has_worked:  # an idle service should not hold on to its largest case's memory
                self._has_worked = False
                return_free_memory()
            self.inbox.look(min(_POLL, self.settings.settle))
        if self.worker.stream.alarm and not self._is_alarmed:
            self._is_alarmed = True
            logger.warning("Drift alarm: every case goes to review until the model is recalibrated.")
        if monotonic() > self._next_log:
            self._log_counts()
        return delivery is not None

    def _log_counts(self) -> None:
        counts, self._next_log = self.intake.counts, monotonic() + _SECONDS_A_METRIC
        if counts.total() > self._logged:
            self._logged = counts.total()
            numbers = {name: counts[name] for name in ("accept", "review", "error")}
            numbers["drift_alarm"] = int(bool(self.worker.stream.alarm))
            self.job.tracker.log_metrics({f"serve/{name}": value for name, value in numbers.items()}, self._logged)


def _silence_dicom_libraries() -> None:
    """Their lines quote what callers send."""
    warnings.filterwarnings("ignore", module="pydicom|pynetdicom")
    for name in ("pydicom", "pynetdicom", "watchfiles"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def _database_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise WriteError(f"Cannot write to {folder}: {error}. Free some space, and start the service again.") from error
