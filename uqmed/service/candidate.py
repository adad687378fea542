"""A listed case, with what tells whether it is new and whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from uqmed.data import Case, Cohort
from uqmed.data.identity import content_digest
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.files import digest_of
from uqmed.io import DicomSeries, source_files
from uqmed.io.formats import stem
from uqmed.io.masks import mask_files
from uqmed.io.nnunet import label_map_beside
from uqmed.io.outputs import is_array_file
from uqmed.io.scan import first_file, whole_source
from uqmed.service.completeness import Completeness, completeness
from uqmed.service.ledger import Delivery, Entry, Ledger
from uqmed.service.settings import ServiceSettings
from uqmed.service.sorting import signature

OPEN_TRANSFER = ".transfer"  # in a series' folder, until the association that brings it has been released

UNPROVEN = (
    "Nothing shows that the series is complete, as it does not state its number of images. "
    "If its sender never pauses for longer than some time, give that as --series_complete_after."
)
_CUT_OFF = "The transfer of the series broke off, so it may lack images."
_DAMAGED = "A damaged file lies beside the series, and may be one of its images."
_GONE = "Images of this series that arrived earlier are no longer in the inbox."
# In times ``settle``: how long a series waits for more images, and for the end of an association.
_SERIES_WAIT, _TRANSFER_WAIT = 5, 30


@dataclass(frozen=True)
class Candidate:
    """A case on its way in.

    Attributes:
        slices: A digest for each image of its DICOM series.
        doubt: Why it may be incomplete.
        wait: For how many seconds its files have to be unchanged.
    """

    case: Case
    files: tuple[Path, ...]  # of its images, with the other volumes of their series
    slices: frozenset[str] = frozenset()
    doubt: str = ""
    wait: float = 0

    @classmethod
    def of(cls, case: Case, cohort: Cohort, ledger: Ledger, settings: ServiceSettings) -> "Candidate":
        found = cls(case, ())
        for place, source in enumerate(map(whole_source, case.images if case.has_image else ())):
            if not isinstance(source, DicomSeries):
                found = replace(found, files=(*found.files, *source_files(source)))
                continue
            files = _whole_series(source, cohort)
            strays = (path for path in cohort.skipped if path.parent == source.files[0].parent)
            state = completeness([*files, *strays], source.series_uid)
            doubt, wait = _doubt_and_wait(source, state, ledger, settings)
            slices = found.slices | {f"{place}{name}" for name in state.slices}
            found = cls(case, (*found.files, *files), slices, found.doubt or doubt, max(found.wait, wait))
        return found

    @property
    def is_incomplete(self) -> bool:
        return self.doubt not in ("", UNPROVEN)

    @cached_property
    def subject(self) -> str:
        """The same when it comes again, with more files or other bytes."""
        case, source = self.case, whole_source(self.case.images[0])
        if isinstance(source, DicomSeries):
            # Without a UID it is one series while its oldest file stays, as the next patient may use the folder.
            place = source.series_uid or min(((signature(path) or "").split()[::-1], path) for path in source.files)
            return digest_of(
                place, source.patient_id, case.position, "" if is_pseudonym(case.case_id) else case.case_id
            )
        return digest_of(source.parent, stem(source), case.position, getattr(case.images[0], "index", 0))

    @cached_property
    def parts(self) -> frozenset[str]:
        """A digest for each file of its stored predictions."""
        return frozenset(digest_of(path, signature(path))[:12] for path in self._prediction_files())

    def _prediction_files(self) -> list[Path]:
        paths = self.case.predictions
        beside = filter(None, map(label_map_beside, filter(is_array_file, paths)))
        return [*(file for path in paths for file in mask_files(path) or source_files(path)), *beside]

    @cached_property
    def contents(self) -> list[str]:
        """Digests of its images' files, and of its predictions'."""
        groups = self.case.images, self.case.predictions
        return [digest_of([content_digest(whole_source(source)) for source in sources]) for sources in groups]

    @property
    def prediction_place(self) -> str:
        return digest_of(self.case.prediction) if self.case.prediction else ""

    def stamp(self) -> str:
        """Changes with any of its files, and with what a table says of it."""
        case, files = self.case, [*self.files, *self._prediction_files()]
        said = case.case_id, case.patient_id, case.site, case.group, case.position, bool(case.problem)
        return digest_of(said, self.doubt, [(path, signature(path)) for path in files])

    def has_outgrown(self, earlier: Entry) -> bool:
        """Whether that result is of a part of this case, or was held back by a doubt that is gone."""
        has_more = bool(earlier.slices and self.slices - {*earlier.slices})
        is_cleared = bool(earlier.doubt) and earlier.doubt != self.doubt and self.slices == {*earlier.slices}
        is_cleared &= earlier.doubt != UNPROVEN or not self.doubt
        return earlier.is_ok and (has_more or is_cleared or bool(earlier.parts and self.parts > {*earlier.parts}))

    def is_part_of(self, earlier: Entry) -> bool:
        """As a series is while it is sent again, and an image once its prediction has been cleared away."""
        if earlier.is_ok and earlier.parts and not self.parts and earlier.contents[:1] == self.contents[:1]:
            return True
        pairs = (self.slices, earlier.slices), (self.parts, earlier.parts)
        return earlier.is_ok and any(own and own < {*others} for own, others in pairs)

    def after(self, earlier: list[Entry]) -> "Candidate":
        is_rest = any(entry.is_retracted and {*entry.slices} - self.slices for entry in earlier)
        return replace(self, doubt=_GONE) if is_rest and not self.is_incomplete else self

    def is_half_replaced(self, earlier: Entry) -> bool:
        """Where a name is used again, a new image must not be paired with the old prediction, nor the reverse."""
        if not earlier.is_ok or not earlier.contents:
            return False
        if self.contents[0] == earlier.contents[0]:
            return self.contents[1] != earlier.contents[1]
        return self.parts == {*earlier.parts}

    def entry(self, case_id: str, *, is_ok: bool) -> Entry:
        path = str(first_file(self.case.images[0]))
        return Entry(case_id, path, is_ok, sorted(self.slices), sorted(self.parts), self.doubt)


def _whole_series(series: DicomSeries, cohort: Cohort) -> list[Path]:
    sources = (whole_source(source) for case in cohort.cases for source in case.images) if series.series_uid else ()
    same = [one for one in sources if isinstance(one, DicomSeries) and one.series_uid == series.series_uid]
    return sorted({path for one in (series, *same) for path in one.files})


def _doubt_and_wait(
    series: DicomSeries, state: Completeness, ledger: Ledger, settings: ServiceSettings
) -> tuple[str, float]:
    if state.is_shown:
        return "", 0
    trusted, folders = settings.series_complete_after, {path.parent for path in series.files}
    wait = _SERIES_WAIT * settings.settle if trusted is None else trusted
    if any((folder / OPEN_TRANSFER).exists() for folder in folders):
        return state.lack or _CUT_OFF, max(wait, _TRANSFER_WAIT * settings.settle)
    if series.series_uid and any(ledger.files(Delivery("unsorted", str(folder))) for folder in folders):
        return state.lack or _DAMAGED, wait
    return state.lack or (UNPROVEN if trusted is None else ""), wait
