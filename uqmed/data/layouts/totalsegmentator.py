"""TotalSegmentator's data sets: ``s0001/ct.nii.gz`` beside ``s0001/segmentations/liver.nii.gz``."""

from uqmed.data.case import Case
from uqmed.data.naming import find_naming
from uqmed.data.search import Search

NAME = "TotalSegmentator"
_IMAGES = ("ct.nii.gz", "mri.nii.gz")


def find(search: Search) -> list[Case] | None:
    folders = search.subfolders(search.folder)
    images = {folder: [folder / name for name in _IMAGES if (folder / name).is_file()] for folder in folders}
    masks = {
        folder: folder / "segmentations" for folder in folders if images[folder] and (folder / "segmentations").is_dir()
    }
    if not masks:
        return None
    search.skipped += [folder for folder in folders if not images[folder]]
    search.notes.append("This layout names no patients, so each case counts as one. A dataset.csv can name them.")
    naming, missing = find_naming([search.folder], search), "The case has no folder segmentations. Restore it."
    return [
        Case(folder.name, folder.name, (found[0],), (masks[folder],), naming=naming)
        if folder in masks
        else Case(folder.name, folder.name, (found[0],), problem=missing if search.labelled else None, naming=naming)
        for folder, found in images.items()
        if found
    ]
