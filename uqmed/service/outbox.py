"""Sending DICOM results to a destination, from a queue on disk."""

import logging
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

from pydicom import dcmread, uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from uqmed.files import digest_of, flush_to_disk, stops_the_run, writing
from uqmed.io.dicom.datasets import silenced
from uqmed.io.dicom_out.rejection import write_rejection_note
from uqmed.service.node import TIMEOUT, hang_up
from uqmed.service.settings import ServiceSettings
from uqmed.structures.rows import Row

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 30  # times ``settle``
_CONNECTION_TIMEOUT = 5  # seconds


class Outbox:
    """Each case's objects are copied to a folder of the queue, and each is deleted once it has been acknowledged.

    An object that the destination refuses stays, and holds up no other.
    """

    def __init__(self, queue: Path, output_dir: Path, settings: ServiceSettings) -> None:
        assert settings.destination
        self._queue, self._output_dir, self._settings = queue, output_dir, settings
        self._destination, self._tls = settings.destination, settings.tls(is_server=False)
        self._entity = AE(settings.dicom_title)
        self._entity.connection_timeout, self._entity.dimse_timeout = _CONNECTION_TIMEOUT, TIMEOUT
        self._sending, self._has_news, self._closed = Lock(), Event(), Event()
        self._sender = Thread(target=self._keep_sending, name="uqmed-outbox", daemon=True)

    def open(self) -> None:
        with writing(self._queue):
            self._queue.mkdir(0o700, exist_ok=True)
        self._sender.start()

    def close(self) -> None:
        """What is not sent by then is sent after the next start."""
        self._closed.set()
        self._has_news.set()
        hang_up(self._entity)
        self._sender.join(_CONNECTION_TIMEOUT + 1)

    def add(self, row: Row) -> bool:
        """Whether the case has any objects."""
        if objects := self._objects(row):
            self._drop(row)
            with writing(self._queue):
                staged = self._staged()
                for name, path in objects.items():
                    shutil.copyfile(path, staged / name)
                self._enqueue(staged, digest_of(row["case_id"]))
        return bool(objects)

    def recall(self, row: Row) -> None:
        """Send no more of a result, and tell the destination that what it has got is rejected."""
        unsent = self._drop(row)
        if sent := [path for name, path in self._objects(row).items() if name not in unsent]:
            with writing(self._queue):
                try:
                    write_rejection_note((staged := self._staged()) / "rejection.dcm", sent)
                except Exception as error:  # the result has to be withdrawn all the same
                    if stops_the_run(error):
                        raise
                    logger.error("The objects of %s were sent, and no note can reject them.", row["case_id"])
                else:
                    self._enqueue(staged, "rejection")

    def _objects(self, row: Row) -> dict[str, Path]:
        paths = sorted((self._output_dir / row["folder"] / "dicom").rglob("*.dcm")) if "folder" in row else []
        return {f"{number:05d}.dcm": path for number, path in enumerate(paths)}

    def _drop(self, row: Row) -> set[str]:
        names = set()
        for entry in self._queue.glob(f"*-{digest_of(row['case_id'])}"):
            with self._sending:
                names |= {path.name for path in entry.glob("*")}
                shutil.rmtree(entry, ignore_errors=True)
        return names

    def _staged(self) -> Path:
        shutil.rmtree(staged := self._queue / ".new", ignore_errors=True)
        staged.mkdir()
        return staged

    def _enqueue(self, staged: Path, name: str) -> None:
        flush_to_disk(*staged.iterdir(), staged)
        staged.rename(self._queue / f"{time.time_ns()}-{name}")
        flush_to_disk(self._queue)
        self._has_news.set()

    def _keep_sending(self) -> None:
        pause, said = 0.0, ""
        while not self._closed.is_set():
            self._has_news.clear()
            trouble = ""
            for entry in sorted(self._queue.glob("[!.]*")):
                try:
                    trouble = self._send(entry) or trouble
                except ConnectionError as error:
                    trouble = str(error)
                    break
                except Exception as error:  # the thread has to outlive whatever a peer or a file does
                    trouble = f"could not be sent an object ({type(error).__name__})"
            if trouble and trouble != said and not self._closed.is_set():
                logger.warning("%s %s. Its results wait, and are sent again.", self._destination.title, trouble)
            elif said and not trouble:
                logger.info("%s has got all its results.", self._destination.title)
            settle, said = self._settings.settle, trouble
            pause = min(max(2 * pause, settle), _LONGEST_PAUSE * settle) if trouble else 0
            self._has_news.wait(pause or None)

    def _send(self, entry: Path) -> str:
        """Says what went wrong with any of its objects."""
        with self._sending, silenced():
            metas = {path: read_file_meta_info(path) for path in sorted(entry.glob("*.dcm"))}
        trouble = ""
        if metas and not self._closed.is_set():
            association = self._associate(
                {(one.MediaStorageSOPClassUID, one.TransferSyntaxUID) for one in metas.values()}
            )
            try:
                for path, meta in metas.items():
                    trouble = self._store(association, path, meta.MediaStorageSOPClassUID) or trouble
            finally:
                association.release()
        with self._sending, suppress(OSError):
            entry.rmdir()  # unless something is left
        return trouble

    def _associate(self, kinds: set[tuple[str, str]]) -> Association:
        entity, (title, host, port) = self._entity, self._destination
        entity.requested_contexts = []
        for sop_class, syntax in sorted(kinds | {(sop_class, uid.ImplicitVRLittleEndian) for sop_class, _ in kinds}):
            entity.add_requested_context(sop_class, syntax)
        options: Any = {"tls_args": self._tls and (self._tls, host), "evt_handlers": [(evt.EVT_CONN_OPEN, _hurry)]}
        try:
            association = entity.associate(host, port, ae_title=title, **options)
        except OSError:  # its name is unknown
            raise ConnectionError("cannot be reached") from None
        if not (association.is_established or association.rejected_contexts):
            raise ConnectionError("refuses the association" if association.is_rejected else "cannot be reached")
        return association

    def _store(self, association: Association, path: Path, sop_class: uid.UID) -> str:
        if sop_class not in (context.abstract_syntax for context in association.accepted_contexts):
            return f"takes no {sop_class.name}"
        with self._sending:
            if self._closed.is_set() or not path.exists():  # it has been recalled
                return ""
            with silenced():
                dataset = dcmread(path)
            status = association.send_c_store(dataset).get("Status") if association.is_established else None
            if status is None:
                raise ConnectionError("broke off a transfer")
            if code_to_category(status) not in ("Success", "Warning"):
                return f"refuses an object, with the status {status:#06x}"
            path.unlink()
        return ""


def _hurry(event: Any) -> None:
    """Else each object waits for a delayed acknowledgement. A peer that stops reading must not block for good."""
    connection = event.assoc.dul.socket.socket
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(TIMEOUT)
