"""What ``uqmed serve`` takes beside a bundle's settings."""

import re
import ssl
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from uqmed.errors import InputError
from uqmed.stored import Settings
from uqmed.workflow.settings import Names, Text

_TITLE = r"[!-?A-\[\]-~][ -?A-\[\]-~]{0,15}"  # DICOM's, but without an @


class Caller(NamedTuple):
    title: str | None  # None stands for any
    network: IPv4Network | IPv6Network


class Destination(NamedTuple):
    title: str
    host: str
    port: int


class ServiceSettings(Settings):
    """What the service and its DICOM node take.

    Args:
        settle: The seconds for which a file has to be unchanged.
        series_complete_after: The seconds after which a series that states no number of images counts as complete.
        audit_rate: The share of patients who are drawn for the audit.
        dicom_port: Makes the service a DICOM node.
        dicom_host: The address on which it listens.
        dicom_title: Its AE title.
        dicom_callers: Who may send, as in ``PACS@192.0.2.7``. By default anyone on this machine.
        dicom_destination: Where results are sent, as ``TITLE@HOST:PORT``.
        dicom_max_mb: The largest object that it takes.
        dicom_max_associations: How many may send at once.
        dicom_cert: A certificate, with which all DICOM uses TLS.
        dicom_key: Its key.
        dicom_ca: The authority that has to have signed the peers' certificates.
    """

    settle: PositiveFloat = 2.0
    series_complete_after: NonNegativeFloat | None = None
    audit_rate: float = Field(default=0.1, ge=0, le=1)
    dicom_port: int | None = Field(default=None, ge=1, le=65535, strict=True)
    dicom_host: str = "127.0.0.1"
    dicom_title: Annotated[Text, Field(pattern=f"^{_TITLE}$")] = "UQMED"
    dicom_callers: Names = []  # noqa: RUF012 (pydantic copies it)
    dicom_destination: str | None = None
    dicom_max_mb: PositiveFloat = 1024
    dicom_max_associations: PositiveInt = 4
    dicom_cert: Path | None = None
    dicom_key: Path | None = None
    dicom_ca: Path | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.callers or ip_address(self.dicom_host).is_loopback):
            raise ValueError(
                f"Other machines can reach --dicom_host {self.dicom_host}. "
                "List those that may send with --dicom_callers, as in PACS@192.0.2.7"
            )
        if self.dicom_key and not self.dicom_cert:
            raise ValueError("--dicom_key needs its certificate in --dicom_cert")
        if self.dicom_port and self.dicom_ca and not self.dicom_cert:
            raise ValueError("--dicom_ca asks for TLS, for which the node needs --dicom_cert")
        if self.destination and (self.destination.host, self.destination.port) == (self.dicom_host, self.dicom_port):
            raise ValueError("--dicom_destination is the node itself. Name the archive that is to get the results")
        return self

    @property
    def callers(self) -> list[Caller]:
        """A title alone would let in whoever claims it."""
        try:
            pairs = (text.rpartition("@")[::2] for text in self.dicom_callers)
            return [Caller(title or None, ip_network(address, strict=False)) for title, address in pairs]
        except ValueError:
            raise ValueError(
                "Write each of --dicom_callers as an IP address or network, with or without a title, "
                "as in PACS@192.0.2.7,198.51.100.0/24"
            ) from None

    @property
    def destination(self) -> Destination | None:
        if self.dicom_destination is None:
            return None
        found = re.fullmatch(rf"({_TITLE})@\[?([\w.:-]+?)]?:([0-9]{{1,5}})", self.dicom_destination)
        if not found or not 0 < int(found[3]) < 2**16:
            raise ValueError("Write --dicom_destination as TITLE@HOST:PORT")
        return Destination(found[1], found[2], int(found[3]))

    def tls(self, *, is_server: bool) -> ssl.SSLContext | None:
        """With an authority's certificate, callers have to show one that it has signed. A destination always has to."""
        if not (self.dicom_cert or self.dicom_ca):
            return None
        try:
            purpose = ssl.Purpose.CLIENT_AUTH if is_server else ssl.Purpose.SERVER_AUTH
            context = ssl.create_default_context(purpose, cafile=self.dicom_ca)
            if self.dicom_cert:
                context.load_cert_chain(self.dicom_cert, self.dicom_key, password="")
        except OSError as error:
            raise InputError(
                f"The files for TLS cannot be used: {error.strerror}. "
                "Give --dicom_cert, --dicom_key and --dicom_ca in the PEM format, and the key without a password."
            ) from None
        if self.dicom_ca:
            context.verify_mode = ssl.CERT_REQUIRED
        return context
