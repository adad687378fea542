"""One search for cases: what the layouts are told, and what they report back besides cases."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from uqmed.data.names import ids_from_paths, is_plain, named_from, numbered
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.errors import InputError
from uqmed.io import DicomSeries, FoundImages, Limits, Source, find_images
from uqmed.io.formats import Format, format_by_name, format_of, starts_like_dicom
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
            self._holds_dicom[folder] = self._has_dicom_below(folder)
            if self._holds_dicom[folder]:
                self.pseudonyms.hide(folder, "the data folder" if folder == self.folder else "a folder of DICOM files")
        return self._holds_dicom[folder]

    def _has_dicom_below(self, folder: Path) -> bool:
        waiting, seen = [folder], set()
        while waiting:
            with suppress(InputError):  # a folder that cannot be listed is named by the layout that needs it
                current = waiting.pop()
                # Links can lead in a circle, and DICOM objects among results say nothing about the inputs' names.
                if (real := os.path.realpath(current)) in seen or _holds_maps(current):
                    continue
                seen.add(real)
                for entry in self.entries(current):
                    if _is_folder(entry):
                        waiting.append(Path(entry.path))
                    elif _is_dicom(Path(entry.path)):
                        return True
        return False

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


def _holds_maps(folder: Path) -> bool:
    return folder.name == "cases" and folder.with_name(".cases_are_results").exists()


def _is_dicom(path: Path) -> bool:
    if is_plain(path):
        return False
    with suppress(OSError):
        is_voxel_data = path.suffix.lower() in (".raw", ".zraw", ".img")  # which can start with any bytes
        return format_by_name(path) is Format.DICOM or (
            path.is_file() and starts_like_dicom(path, needs_preamble=is_voxel_data)
        )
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
