"""Images and DICOM series in any folders, or a single file. These have no labels."""

from collections import defaultdict
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.names import numbered
from uqmed.data.search import Search
from uqmed.errors import InputError
from uqmed.io.formats import is_plain
from uqmed.io.scan import DicomSeries

NAME = "images in folders"


def find(search: Search) -> list[Case] | None:
    if search.labelled:
        return None
    if not search.is_input(search.folder.resolve()):
        raise InputError(
            f"{search.folder} is the output folder too, so results would be taken for images. Change output_dir."
        )
    found = search.images(search.folder)
    search.skipped += found.skipped
    series = [source for source in found.sources if isinstance(source, DicomSeries)]
    cases, broken = series_cases(series, dict(found.broken), search)

    files: dict[Path, str | None] = {source: None for source in found.sources if isinstance(source, Path)}
    files |= broken
    ids = search.ids(path for path in files if is_plain(path))
    for path, problem in sorted(files.items()):
        name = ids.get(path) or search.pseudonyms.unreadable(path)
        cases.append(Case(name, name, (path,), problem=problem and search.pseudonyms.scrub(problem)))
    return cases


def series_cases(
    series: list[DicomSeries], broken: dict[Path, str], search: Search
) -> tuple[list[Case], dict[Path, str]]:
    """A case for each series, and the broken files that belong to none of them.

    A broken file beside the slices of one series may be its first or last, whose loss would leave no gap to notice.
    """
    stacks = defaultdict(list)
    for one in series:
        for folder in {file.parent for file in one.files} if len(one.files) > 1 else ():
            stacks[folder].append(one)
    problems, others = {}, {}
    for path, reason in broken.items():
        if len(owners := stacks[path.parent]) == 1 and not path.is_dir():
            number = sum(file < path for file in search.files(path.parent)) + 1
            search.pseudonyms.hide(path, f"file {number} (by name) of {search.pseudonyms.series(owners[0])}")
            problems[owners[0]] = search.pseudonyms.scrub(reason)
        else:
            others[path] = reason
    names = numbered([search.pseudonyms.series(one) for one in series])
    cases = [
        Case(name, search.pseudonyms.patient(one), (one,), problem=problems.get(one))
        for name, one in zip(names, series, strict=True)
    ]
    return cases, others
