"""One search for cases: what the layouts are told, and what they report back besides cases."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from uqmed.data.names import is_plain
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.errors import InputError
from uqmed.io import DicomSeries, FoundImages, Limits, Source, find_images
from uqmed.io.formats import format_of
from uqmed.io.refusals import reading


@dataclass
class Search:
    """``problems`` are faults of the whole data set. They are gathered, so that all can be shown at once."""

    folder: Path
    labelled: bool
    limits: Limits
    pseudonyms: Pseudonyms
    exclude: Path | None = None
    notes: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _found: dict[Path, FoundImages] = field(default_factory=dict)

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
        wanted = (entry for entry in visible if not (_is_folder(entry) and self.is_output(Path(entry.path))))
        return sorted(wanted, key=lambda entry: entry.name)

    def subfolders(self, folder: Path) -> list[Path]:
        return [folder / entry.name for entry in self.entries(folder) if _is_folder(entry)]

    def files(self, folder: Path) -> list[Path]:
        return [folder / entry.name for entry in self.entries(folder) if not _is_folder(entry)]

    def is_output(self, folder: Path) -> bool:
        return self.exclude is not None and folder.name == self.exclude.name and folder.resolve() == self.exclude

    def images(self, path: Path) -> FoundImages:
        """The images in a folder tree, or the one that a file stands for. Each path is searched only once."""
        if path not in self._found:
            self._found[path] = self._without_output(path, find_images(path)) if path.is_dir() else _of_file(path)
        return self._found[path]

    def _without_output(self, folder: Path, found: FoundImages) -> FoundImages:
        if self.exclude is None or folder.resolve() not in self.exclude.parents:
            return found
        output = folder / self.exclude.relative_to(folder.resolve())

        def is_input(source: Source) -> bool:
            return not (source.files[0] if isinstance(source, DicomSeries) else source).is_relative_to(output)

        return FoundImages(
            list(filter(is_input, found.sources)),
            list(filter(is_input, found.skipped)),
            [(path, reason) for path, reason in found.broken if is_input(path)],
        )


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
