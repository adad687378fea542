"""One search for cases: what the layouts are told, and what they report back besides cases."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from uqmed.data.names import ids_from_paths, named_from, numbered
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.errors import InputError
from uqmed.io import FoundImages, Limits, find_images
from uqmed.io.formats import format_of, is_plain
from uqmed.io.refusals import reading
from uqmed.io.tree import holds_dicom


@dataclass
class Search:
    """``problems`` are faults of the whole data set. They are gathered, so that all can be shown at once."""

    folder: Path
    labelled: bool
    limits: Limits
    pseudonyms: Pseudonyms
    exclude: Path | None = None
    prediction_dir: Path | None = None
    contrasts: Sequence[str] = ()  # of a BIDS folder
    label_contrast: str | None = None
    takes_any_contrast: bool = False
    whole_nodules: bool = False  # whether a labelled case of LIDC is a nodule, or one of its slices
    notes: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _found: dict[Path, FoundImages] = field(default_factory=dict)
    _holds_dicom: dict[Path, bool] = field(default_factory=dict)

    def without_labels(self) -> "Search":
        """A fresh search for unlabelled cases, which reads no header again."""
        return replace(self, labelled=False, notes=[], skipped=[], problems=[])

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """A folder's content by name, without hidden files and the output folder. Empty if it is no folder."""
        try:
            with os.scandir(folder) as entries:
                visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
        wanted = (entry for entry in visible if not _is_folder(entry) or self.is_input(Path(entry.path)))
        return sorted(wanted, key=lambda entry: entry.name)

    def subfolders(self, folder: Path) -> list[Path]:
        return [folder / entry.name for entry in self.entries(folder) if _is_folder(entry)]

    def files(self, folder: Path) -> list[Path]:
        return [folder / entry.name for entry in self.entries(folder) if not _is_folder(entry)]

    def is_input(self, folder: Path) -> bool:
        return self.exclude is None or folder.name != self.exclude.name or folder.resolve() != self.exclude

    def images(self, path: Path) -> FoundImages:
        """The images in a folder tree, or the one that a file stands for. Each path is searched only once."""
        if path not in self._found:
            self._found[path] = find_images(path, self.is_input) if path.is_dir() else _of_file(path)
        return self._found[path]

    def ids(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Ids for image files: their names, or pseudonyms where those may be patients' names."""
        ids = ids_from_paths(paths)
        private = [path for path, name in ids.items() if self.is_private(path, named_from(path, name))]
        return ids | dict(zip(private, numbered(list(map(self.pseudonyms.image, private))), strict=True))

    def is_private(self, path: Path, highest: Path | None = None) -> bool:
        """Whether the file lies below a folder that holds DICOM, as exports name folders and files after patients.

        That is the data folder, or for a file outside it, its own or the ``highest`` that its id names.
        """
        folder = self.folder if self.folder.is_dir() else self.folder.parent
        if not path.is_relative_to(folder) or ".." in path.parts[len(folder.parts) :]:
            folder = path.parent if highest in (None, path) else highest or path
        return self.holds_dicom(folder)

    def holds_dicom(self, folder: Path) -> bool:
        if folder not in self._holds_dicom:
            self._holds_dicom[folder] = self._names_inputs(folder) and holds_dicom(folder, self._names_inputs)
            if self._holds_dicom[folder]:
                self.pseudonyms.hide(folder, "the data folder" if folder == self.folder else "a folder of DICOM files")
        return self._holds_dicom[folder]

    def _names_inputs(self, folder: Path) -> bool:
        """DICOM objects among results say nothing about the inputs' names."""
        holds_maps = folder.name == "cases" and folder.with_name(".cases_are_results").exists()
        return self.is_input(folder) and not holds_maps


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or to a place that may not be read
        return False


def _of_file(path: Path) -> FoundImages:
    if is_plain(path):
        return FoundImages([path])
    try:
        with reading(path):
            format_of(path)
            from uqmed.io.dicom.grouping import series_at

            return FoundImages([series_at(path)])
    except InputError as error:
        return FoundImages(broken=[(path, str(error))])
