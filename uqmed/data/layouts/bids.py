"""BIDS: ``sub-01/ses-1/anat/sub-01_ses-1_T1w.nii.gz``. What lies in ``derivatives`` is no image to predict from."""

import re
from collections import defaultdict
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search
from uqmed.errors import InputError, counted, listed

NAME = "BIDS"
_FILE = re.compile(r"(?P<scan>sub-[^_]+(_[^_-]+-[^_]+)*)_(?P<contrast>[A-Za-z0-9]+)\.nii(\.gz)?")


def find(search: Search) -> list[Case] | None:
    subjects = [folder for folder in search.subfolders(search.folder) if folder.name.startswith("sub-")]
    scans: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for subject in subjects:
        sessions = [subject, *(folder for folder in search.subfolders(subject) if folder.name.startswith("ses-"))]
        for path in (path for session in sessions for path in search.files(session / "anat")):
            if match := _FILE.fullmatch(path.name):
                scans[subject.name, match["scan"]][match["contrast"]] = path
    if not scans or (search.labelled and not search.label_contrast):
        return None
    present = sorted({contrast for files in scans.values() for contrast in files})
    contrasts = search.contrasts or (present if len(present) == 1 else [])
    needed = [*contrasts, *([search.label_contrast] if search.labelled and search.label_contrast else [])]
    if not contrasts and search.takes_any_contrast:
        contrasts = needed = ["T1w"] if "T1w" in present else present[:1]
        search.notes.append(
            f"The data has {listed(present)}, and this is about {contrasts[0]}. A run takes --contrast."
        )
    if not contrasts or not set(needed) <= set(present):
        raise InputError(f"{search.folder} has the contrasts {listed(present, most=12)}. Choose with --contrast.")
    cases = [
        Case(f"{scan}_{contrasts[0]}", subject, paths[: len(contrasts)], paths[len(contrasts) :])
        for (subject, scan), files in sorted(scans.items())
        if len(paths := tuple(files[contrast] for contrast in needed if contrast in files)) == len(needed)
    ]
    if incomplete := sum(contrasts[0] in files for files in scans.values()) - len(cases):
        search.notes.append(f"Left out for want of {' or '.join(needed[1:])}: {counted(incomplete, 'scan')}.")
    return cases
