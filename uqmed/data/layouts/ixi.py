"""IXI as downloaded: ``IXI-T1/IXI002-Guys-0828-T1.nii.gz`` beside ``IXI-T2/IXI002-Guys-0828-T2.nii.gz``."""

import re
from collections import defaultdict
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search
from uqmed.errors import counted, listed
from uqmed.io.formats import is_plain

NAME = "IXI"
_FILE = re.compile(r"(?P<scan>(?P<subject>IXI\d+)-(?P<site>[A-Za-z]+)(-\d+)?)-(?P<contrast>[\w-]+)\.nii(\.gz)?")


def find(search: Search) -> list[Case] | None:
    folders = search.subfolders(search.folder)
    contrasts = [folder for folder in folders if re.fullmatch(r"IXI[-_]\w+", folder.name)]
    nested = [inner for folder in contrasts for inner in search.subfolders(folder)]
    files = [path for folder in (search.folder, *contrasts, *nested) for path in search.files(folder)]
    matches = {path: match for path in files if (match := _FILE.fullmatch(path.name))}
    if not any(match["contrast"] == "T1" for match in matches.values()):
        return None
    if not search.labelled and any(is_plain(path) and path not in matches for path in files):
        return None  # a folder of new images, some of which happen to be from IXI

    scans: dict[tuple[str, str, str], dict[str, Path]] = defaultdict(dict)
    for path in files:
        match = matches.get(path)
        if match is None or match["contrast"] not in ("T1", "T2"):
            search.skipped.append(path)
        elif scans[match["scan"], match["subject"], match["site"]].setdefault(match["contrast"], path) != path:
            search.problems.append(f"{match['scan']} has a second {match['contrast']} file, {path}. Remove one.")
    search.skipped += [folder for folder in folders if folder not in contrasts]

    cases, incomplete = [], []
    for (scan, subject, site), paths in sorted(scans.items()):
        if "T1" in paths and ("T2" in paths or not search.labelled):
            labels = (paths["T2"],) if "T2" in paths else ()
            cases.append(Case(f"{scan}-T1", subject, (paths["T1"],), labels, site=site))
        else:
            incomplete.append(subject)
            search.skipped += paths.values()
    if incomplete:
        lack = "T1 or T2" if search.labelled else "T1"
        search.notes.append(
            f"Left out for want of {lack}: {counted(len(incomplete), 'subject')} ({listed(incomplete)})."
        )
    return cases
