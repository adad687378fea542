"""What makes a case the same one on another day, wherever its files lie."""

from functools import cache
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.names import named_from
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.files import digest_of, file_digest
from uqmed.io import DicomSeries, source_files
from uqmed.io.formats import is_plain, stem
from uqmed.io.masks import mask_files
from uqmed.io.scan import whole_source


class Identities:
    """Reads each source once, as thousands of cases can share one file."""

    def __init__(self) -> None:
        self._content = cache(content_digest)

    def of(self, case: Case) -> tuple[str, str]:
        """A digest of the case's content, which is empty if a file cannot be read, and a digest of its place."""
        sources = [*map(whole_source, case.images), *case.predictions]
        first, contents = sources[0], [*map(self._content, sources)]
        path = first if isinstance(first, Path) else first.files[0].parent
        # An id that uqmed made up changes with the files around it. One that the user gave is part of the case.
        is_made_up = is_pseudonym(case.case_id) or named_from(path, case.case_id)
        name = (stem(path) if is_plain(path) else "") if is_made_up else case.case_id
        part = name, case.position, getattr(case.images[0], "index", None)
        place = path.absolute() if isinstance(first, Path) else first.series_uid or path.absolute()
        return digest_of(contents, part) if all(contents) else "", digest_of(str(place), part)


def content_digest(source: Path | DicomSeries) -> str:
    try:
        if isinstance(source, Path) and (masks := mask_files(source)):  # whose names say what they are
            return digest_of([(mask.name, content_digest(mask)) for mask in masks])
        files = source_files(source)
        return digest_of(sorted(map(file_digest, files))) if files and all(map(Path.is_file, files)) else ""
    except OSError:
        return ""
