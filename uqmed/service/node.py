"""A DICOM node that stores what it is sent in the inbox."""

import hashlib
import logging
import os
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from ipaddress import ip_address
from pathlib import Path
from socketserver import BaseServer
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.dul import DULServiceProvider
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from uqmed.errors import InputError
from uqmed.files import WriteError, digest_of, flush_to_disk, whole_file, writing
from uqmed.io.dicom.datasets import silenced
from uqmed.service.candidate import OPEN_TRANSFER
from uqmed.service.settings import ServiceSettings

logger = logging.getLogger(__name__)

TIMEOUT = 60  # seconds
_STORED, _OUT_OF_RESOURCES, _NOT_UNDERSTOOD = 0x0000, 0xA700, 0xC000
_UNKNOWN_CALLER = 1, 1, 3
_LONGEST_PDU = 2**20
_CONNECTIONS_PER_ASSOCIATION = 4  # beyond the limit a caller is told to try later, and beyond this it is not answered
# Those that uqmed reads, lossless ones first. A deflated object could unpack to any size.
_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    *(uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless),
    *(uid.ExplicitVRBigEndian, uid.JPEG2000, uid.JPEGLSNearLossless, uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit),
]


class _Server(ThreadedAssociationServer):
    """Turns strangers away before it reads a byte, and lets no slow handshake hold up the others."""

    daemon_threads = True
    admits: Callable[[str], bool]
    tls: ssl.SSLContext | None

    def verify_request(self, request: Any, client_address: Any) -> bool:
        has_room = len(self.active_associations) < _CONNECTIONS_PER_ASSOCIATION * self.ae.maximum_associations
        return self.admits(client_address[0]) and has_room

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(TIMEOUT)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().finish_request(self.tls.wrap_socket(request, server_side=True) if self.tls else request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.warning("A DICOM connection from %s failed before it began. Check its TLS.", client_address[0])

    def shutdown(self) -> None:
        BaseServer.shutdown(self)
        self.server_close()


class Node:
    """Answers C-ECHO and C-STORE. An object is acknowledged once it is on disk, under names that are digests."""

    def __init__(self, folder: Path, settings: ServiceSettings) -> None:
        self._folder, self._settings, self._callers = folder, settings, settings.callers
        self._writing, self._is_full = threading.Lock(), False
        self._entity = AE(settings.dicom_title)
        self._entity.maximum_associations = settings.dicom_max_associations
        self._entity.network_timeout = TIMEOUT
        self._entity.add_supported_context(Verification, ALL_TRANSFER_SYNTAXES)
        for context in AllStoragePresentationContexts:
            self._entity.add_supported_context(str(context.abstract_syntax), _SYNTAXES)  # type: ignore[arg-type]

    def open(self) -> None:
        settings, tls = self._settings, self._settings.tls(is_server=True)
        with writing(self._folder):
            self._folder.mkdir(0o750, exist_ok=True)
        handlers: Any = [
            (evt.EVT_CONN_OPEN, self._limit),
            (evt.EVT_REQUESTED, self._check_title),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_RELEASED, self._end_transfer),
        ]
        address = settings.dicom_host, settings.dicom_port or 0
        try:
            server: Any = self._entity.make_server(address, evt_handlers=handlers, server_class=_Server)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {address[0]}, port {address[1]}: {error.strerror}. Choose another --dicom_port."
            ) from None
        server.admits, server.tls, self._server = self._admits, tls, server
        threading.Thread(target=server.serve_forever, args=[0.1], name="uqmed-node", daemon=True).start()

    def close(self) -> None:
        """A sender whose transfer is cut off learns of it, and sends again."""
        self._server.shutdown()
        hang_up(self._entity)

    def _admits(self, address: str, title: str | None = None) -> bool:
        found = ip_address(address)
        found = getattr(found, "ipv4_mapped", None) or found
        titles = [caller.title for caller in self._callers if found in caller.network] if self._callers else [None]
        if not (is_known := bool(titles) and (title is None or None in titles or title in titles)):
            logger.warning("A DICOM caller at %s was refused, as --dicom_callers does not list it.", address)
        return is_known

    def _check_title(self, event: Event) -> None:
        caller: Any = event.assoc.requestor
        if not self._admits(caller.address, caller.primitive.calling_ae_title.strip()):
            event.assoc.acse.send_reject(*_UNKNOWN_CALLER)
            event.assoc.kill()

    def _limit(self, event: Event) -> None:
        """pynetdicom gathers an object in memory, however large it is."""
        connection: Any = event.assoc.dul.socket
        receive, transfer = connection.recv, _transfer(event.assoc)

        def limited(count: int) -> bytearray:
            transfer.bytes += count
            if count > _LONGEST_PDU or transfer.bytes > self._settings.dicom_max_mb * 2**20:
                logger.warning("A DICOM object was refused, as it is above --dicom_max_mb.")
                raise OSError
            return receive(count)

        connection.recv = limited

    def _store(self, event: Event) -> int:
        transfer, content = _transfer(event.assoc), event.encoded_dataset()
        transfer.bytes = 0
        try:
            with silenced():
                header = dcmread(BytesIO(content), stop_before_pixels=True)
                folder = self._folder / digest_of(str(header.SeriesInstanceUID), str(header.get("PatientID") or ""))
        except Exception:  # whatever pydicom makes of a damaged object
            logger.warning("A DICOM object was refused, as it is damaged or names no series.")
            return _NOT_UNDERSTOOD
        # By its content, so that the same object is stored once, and no other ever takes its place.
        path = folder / f"{hashlib.sha256(content).hexdigest()[:32]}.dcm"
        try:
            with self._writing, writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / OPEN_TRANSFER).touch()
                with whole_file(path) as partial:
                    partial.write_bytes(content)
                    flush_to_disk(partial)
                flush_to_disk(folder, *([] if folder in transfer.last else [self._folder]))
        except WriteError as error:
            if not self._is_full:
                logger.error("DICOM objects are refused. %s", error)
            self._is_full, transfer.has_failed = True, True
            return _OUT_OF_RESOURCES
        self._is_full, transfer.last[folder] = False, path
        return _STORED

    def _end_transfer(self, event: Event) -> None:
        transfer = _transfer(event.assoc)
        for folder, path in () if transfer.has_failed else transfer.last.items():
            with suppress(OSError):  # the folder may have been cleared away
                (folder / OPEN_TRANSFER).unlink(missing_ok=True)
                os.utime(path)  # so that the inbox looks at the series again


def hang_up(entity: AE) -> None:
    """An orderly abort would wait for a peer that has fallen silent, and the process could not end."""
    for thread in threading.enumerate():
        if isinstance(thread, DULServiceProvider) and thread.assoc.ae is entity and thread.socket:
            with suppress(OSError, AttributeError):  # it has just been closed
                socket.socket.shutdown(thread.socket.socket, socket.SHUT_RDWR)  # type: ignore[arg-type]


class _Transfer:
    def __init__(self) -> None:
        self.bytes = 0  # of the object under way
        self.last: dict[Path, Path] = {}  # the last file of each series
        self.has_failed = False


def _transfer(association: Association) -> _Transfer:
    return vars(association).setdefault("uqmed_transfer", _Transfer())
