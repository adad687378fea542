"""Sequential names that stand in for DICOM's identifiers."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from uqmed.data.names import storable
from uqmed.files import file_digest
from uqmed.io.refusals import describe
from uqmed.io.scan import DicomSeries
from uqmed.stored import StoredFile

# The standard's own UIDs, such as those of transfer syntaxes, name nobody and help to explain an error.
_UID = r"(?<!\d)(?<!\d\.)(?!1\.2\.840\.10008\.)(?:\d+(?:\.\d+){4,}|2\.25\.\d{6,})"


def is_pseudonym(name: str) -> bool:
    """Also for a part of a series, such as ``series-0001_nodule-2``."""
    return re.fullmatch(r"(patient|series)-[0-9]{4,9}(_.*)?", name) is not None


class _SavedPseudonyms(StoredFile):
    indent, file_mode = 1, 0o600
    patients: dict[str, str] = Field(default_factory=dict)  # PatientID to pseudonym
    patients_without_id: dict[str, str] = Field(default_factory=dict)  # SeriesInstanceUID to pseudonym
    series: dict[str, str] = Field(default_factory=dict)  # SeriesInstanceUID to pseudonym
    locations: dict[str, str] = Field(default_factory=dict)  # a series' pseudonym to the first of its files

    def names(self) -> list[str]:
        return [*self.patients.values(), *self.patients_without_id.values(), *self.series.values()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Two patients under one name would be split, and counted, as one."""
        if len({name for name in self.names() if re.fullmatch(r"(patient|series)-[0-9]{1,9}", name)}) < len(
            self.names()
        ):
            raise ValueError("a pseudonym stands twice, or was changed")
        return self


class Pseudonyms:
    """Gives ``patient-0001`` and ``series-0001``, the same in every run that uses the file at ``path``.

    Args:
        used: Texts with the pseudonyms that were given before, for when the file is lost or out of date.
    """

    def __init__(self, path: Path | None = None, used: Iterable[str] = ()) -> None:
        self.path = path
        self._record = _SavedPseudonyms.read(path) if path and path.exists() else _SavedPseudonyms()
        self._has_news = False
        self._hidden: dict[str, str] = {}
        self._seen: set[Path] = set()  # the first file of each series, as the system spells it
        # Not their count, since a patient who withdraws may have been taken out of the file.
        self._highest = Counter[str]()
        self._used = used
        for kind, number in (name.split("-") for name in self._record.names()):
            self._highest[kind] = max(self._highest[kind], int(number))

    @property
    def patient_ids(self) -> dict[str, str]:
        """The PatientID behind each pseudonym."""
        return {pseudonym: patient_id for patient_id, pseudonym in self._record.patients.items()}

    def patient(self, series: DicomSeries) -> str:
        record = self._record
        if patient_id := series.patient_id.strip():
            return self._name("patient", record.patients, patient_id)
        # Nothing shows that two such series are of one person, so each is a patient of its own.
        return self._name("patient", record.patients_without_id, _identity(series))

    def _name(self, kind: str, names: dict[str, str], identifier: str) -> str:
        if identifier not in names:
            for text in self._used:  # read only once a new name is needed
                for used_kind, number in re.findall(r"(patient|series)-([0-9]{4,8})(?![0-9])", text):
                    self._highest[used_kind] = max(self._highest[used_kind], int(number))
            self._used = ()
            self._highest[kind] += 1
            self._has_news = True
            names[identifier] = f"{kind}-{self._highest[kind]:04d}"
        return names[identifier]

    def series(self, series: DicomSeries) -> str:
        """The series' pseudonym. From now on, ``scrub`` also knows its paths and its patient."""
        record = self._record
        name = self._name("series", record.series, _identity(series))
        location = storable(str(series.files[0].absolute()))
        self._has_news |= record.locations.get(name) != location
        record.locations[name] = location
        self._seen.add(series.files[0])
        self.patient(series)
        for number, file in enumerate(sorted(series.files), start=1):
            self.hide(file, f"file {number} (by name) of {name}")
        if len(series.files) > 1:
            self._hidden[describe(series)] = f"The DICOM {name}"
        for folder in {file.parent for file in series.files}:
            self.hide(folder, name)
        return name

    def unreadable(self, path: Path, uid: str = "") -> str:
        """A series' pseudonym for a DICOM file or folder whose identifiers cannot be read."""
        name = self.series(DicomSeries((path,), series_uid=uid, patient_id="", modality=""))
        self.hide(path, name)
        return name

    def image(self, path: Path) -> str:
        """A series' pseudonym for an image file among DICOM. It goes by the content, as it does by a series' UID."""
        with suppress(OSError):
            if path.is_file():
                return self.unreadable(path, f"{file_digest(path)} {storable(path.name)}")
        return self.unreadable(path)

    def hide(self, path: Path, replacement: str) -> None:
        """Have ``scrub`` replace this path, and its last part where that is no ordinary word."""
        for spelling in (str(path), os.path.abspath(path)):  # noqa: PTH100  (resolving would follow links)
            if os.sep in spelling.strip(os.sep) or _is_distinctive(spelling):
                self._hidden[spelling] = replacement
        if _is_distinctive(path.name):
            self._hidden[path.name] = replacement

    def hide_folders_up_to(self, root: Path) -> None:
        """Any folder above a series may be named after its patient, even the data folder itself."""
        root = Path(os.path.abspath(root))  # noqa: PTH100
        for location in (*map(Path, self._record.locations.values()), *self._seen):
            for folder in Path(os.path.abspath(location)).parents:  # noqa: PTH100
                if folder.is_relative_to(root) and str(folder) not in self._hidden:
                    self.hide(folder, "the data folder" if folder == root else "a folder of DICOM files")

    def forget_paths(self) -> None:
        """For a service, which speaks of one delivery at a time, and would hold every file's path for good."""
        self._hidden, self._seen = {}, set()

    def scrub(self, text: str) -> str:
        """The message without paths of DICOM files, PatientIDs and UIDs."""
        record = self._record
        # From copies, as another thread may be adding names.
        known = {name: new for name, new in record.patients.copy().items() if name in text and _is_distinctive(name)}
        known |= {name: new for name, new in self._hidden.copy().items() if name in text}
        present = sorted(known, key=len, reverse=True)
        if present:
            names = "|".join(map(re.escape, present))
            text = re.sub(rf"(?<![^\W_])(?:{names})(?![^\W_])", lambda match: known[match[0]], text)
        text = re.sub(
            r"(?i)(patient ?id\W{1,3})([\w-]+)", lambda match: match[1] + record.patients.get(match[2], match[2]), text
        )
        return re.sub(_UID, lambda match: record.series.get(match[0], "<UID>"), text)

    def save(self) -> None:
        """Write the file that maps pseudonyms back, if there is anything new to write."""
        if self.path is not None and self._has_news:
            self._record.write(self.path)
            self._has_news = False


def _identity(series: DicomSeries) -> str:
    return series.series_uid or ascii(str(series.files[0].absolute()))


def _is_distinctive(name: str) -> bool:
    """Whether the name is unlikely to stand in a message as a number or a word."""
    if name.isdigit():
        return len(name) >= 5
    is_word = name.isalpha() and (name.islower() or name.upper() in ("DICOM", "NIFTI", "RTSTRUCT"))
    return len(name) >= 4 and not is_word
