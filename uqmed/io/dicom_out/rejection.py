"""The note by which DICOM takes back objects that have been sent."""

from collections.abc import Sequence
from pathlib import Path

import highdicom
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from uqmed.files import whole_file
from uqmed.io.dicom.datasets import read_header, silenced
from uqmed.io.dicom_out.origin import SOFTWARE, encode

SERIES_NUMBER = 9000
REJECTED = Code("113001", "DCM", "Rejected for Quality Reasons")
_WHY = "These results were computed before all images had arrived. Do not use them."


def write_rejection_note(path: Path, objects: Sequence[Path]) -> None:
    """A Key Object Selection, as in IHE's Imaging Object Change Management. Archives that know it hide the objects."""
    with silenced():
        headers = [read_header(file) for file in objects]
        note = highdicom.ko.KeyObjectSelectionDocument(
            evidence=headers,
            content=highdicom.ko.KeyObjectSelection(REJECTED, headers, description=_WHY),
            series_instance_uid=generate_uid(prefix=None),
            series_number=SERIES_NUMBER,
            sop_instance_uid=generate_uid(prefix=None),
            instance_number=1,
            manufacturer=SOFTWARE,
            series_description="Rejected: results of an incomplete series",
            specific_character_set="ISO_IR 192",
        )
        with whole_file(path) as partial:
            partial.write_bytes(encode(note))
