"""From a delivery to its cases, by the layouts that ``infer`` reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uqmed.data import Case, Cohort
from uqmed.data.find import survey
from uqmed.data.names import ids_from_paths, storable
from uqmed.data.predictions import output_names, with_predictions
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.data.search import Search
from uqmed.datasets.cases import failure_text
from uqmed.errors import InputError
from uqmed.io import FoundImages
from uqmed.io.finding import with_series
from uqmed.io.formats import is_plain, may_be_dicom, stem
from uqmed.io.tree import told_apart
from uqmed.service.inbox import Inbox
from uqmed.service.ledger import Delivery, Ledger
from uqmed.workflow import Job

_NAMINGS = ("labels.json", "dataset.json")
_CONTESTED = (
    "Its stored prediction fits several images by name, so it may be another's. Deliver them again under names of "
    "their own."
)


@dataclass
class _Excerpt(Search):
    """Sees some files as if they were alone in their folders, so that it takes no longer in a full inbox."""

    shown: Sequence[Path] = ()
    namesakes: Sequence[Path] = ()
    is_among_dicom: bool = False

    def entries(self, folder: Path) -> list[Any]:
        below = {folder / path.relative_to(folder).parts[0] for path in self.shown if folder in path.parents}
        return sorted(below | {folder / name for name in _NAMINGS if (folder / name).is_file()})

    def subfolders(self, folder: Path) -> list[Path]:
        return list(filter(Path.is_dir, self.entries(folder)))

    def images(self, path: Path) -> FoundImages:
        if path not in self._found:
            files = (file for file in self.shown if file.is_relative_to(path))
            self._found[path] = with_series(told_apart(files, FoundImages()))
        return self._found[path]

    def ids(self, paths: Any) -> dict[Path, str]:
        own = list(paths)
        if self.is_among_dicom:
            return super().ids(own)
        return {path: name for path, name in ids_from_paths([*own, *self.namesakes]).items() if path in own}

    def holds_dicom(self, folder: Path) -> bool:
        return self.is_among_dicom


class Lister:
    def __init__(self, job: Job, inbox: Inbox, ledger: Ledger) -> None:
        self._job, self._inbox, self._ledger, self._folders = job, inbox, ledger, inbox.folders

    def cohort(self, delivery: Delivery) -> Cohort:
        """A delivery that cannot be listed gives one case with the problem. One without images gives none."""
        files, pseudonyms = self._ledger.files(delivery), self._job.pseudonyms
        is_data_set = delivery.kind == "data set"
        pseudonyms.forget_paths()
        if is_private := self._ledger.holds_dicom:
            self._hide_folders(files)
        if not files or (delivery.kind == "output" and not any(is_plain(one) or may_be_dicom(one) for one in files)):
            return Cohort((), "")
        if is_data_set:
            search = Search(**self._options(Path(delivery.key)))
        else:
            search = self._excerpt(self._folders.inbox, files)
            search.prediction_dir = self._folders.predictions if delivery.kind == "output" else None
        try:
            cohort = survey(search)
            if search.problems and (is_data_set or delivery.kind == "output"):
                raise InputError(search.problems[0])
        except Exception as error:
            path = next((path for path in files if path.suffix.lower() in (".csv", ".json") and is_data_set), files[0])
            name = pseudonyms.unreadable(path) if is_private else storable(Path(delivery.key).name)
            return Cohort((Case(name, name, (path,), problem=failure_text(error)),), "")
        return cohort

    def paired(self, case: Case, delivery: Delivery) -> Case | None:
        """With its stored prediction, or None while there is none that has stopped changing."""
        folder = self._folders.predictions
        if case.prediction or case.problem or not (folder and self._folders.pairs):
            return case
        candidates = [Delivery("prediction", name) for name in dict.fromkeys(output_names(case)) if name]
        for candidate in candidates:
            self._ledger.add_partner(candidate, delivery)
        if any(self._inbox.last_change(candidate) for candidate in candidates):
            return None
        found = next(filter(self._ledger.files, candidates), None)
        files = self._ledger.files(found) if found else []
        if not found or not any(is_plain(path) or may_be_dicom(path) for path in files):
            return None
        if self._is_contested(found, delivery):
            return replace(case, problem=_CONTESTED)
        for path in (*files, folder / stem(files[0])) if is_pseudonym(case.case_id) else ():
            self._job.pseudonyms.hide(path, f"the prediction of {case.case_id}")
        try:
            return with_predictions(Cohort((case,), ""), folder, self._excerpt(folder, files)).cases[0]
        except InputError as error:
            return replace(case, problem=str(error))

    def _is_contested(self, prediction: Delivery, delivery: Delivery) -> bool:
        """Whether it could as well be that of another image, which has no result yet."""
        ledger = self._ledger
        namesakes = (
            ledger.file(path) for ending in ("", "_0000") for path in ledger.namesakes(prediction.key + ending)
        )
        others = {*ledger.partners(prediction), *(one[1] for one in namesakes if one and one[1].kind == "file")}
        return any(ledger.files(other) and not ledger.has_result(other) for other in others - {delivery})

    def _excerpt(self, folder: Path, files: Sequence[Path]) -> _Excerpt:
        namesakes = self._ledger.namesakes(stem(files[0]))
        elsewhere = [path for path in namesakes if path.parent != files[0].parent and is_plain(path)]
        is_among_dicom = self._ledger.holds_dicom
        return _Excerpt(**self._options(folder), shown=files, namesakes=elsewhere, is_among_dicom=is_among_dicom)

    def _options(self, folder: Path) -> dict[str, Any]:
        job = self._job
        known = {"limits": job.limits, "pseudonyms": job.pseudonyms, "contrasts": job.settings.contrast or ()}
        return {"folder": folder, "labelled": False, "exclude": job.output_dir.resolve(), **known}

    def _hide_folders(self, files: Sequence[Path]) -> None:
        """Exports name folders after patients."""
        for folder in {folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)}:
            if any(root in folder.parents for root in self._folders.roots):
                self._job.pseudonyms.hide(folder, "a folder of the inbox")
