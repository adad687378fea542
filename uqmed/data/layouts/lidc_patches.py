"""LIDC cut into patches: ``LIDC-IDRI-0001/nodule-0/{images,mask-0,…,mask-3}/slice-0.png``."""

import re
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search

NAME = "LIDC patches"
_RATERS = 4


def find(search: Search) -> list[Case] | None:
    patients = [search.folder] if _nodules(search.folder, search) else search.subfolders(search.folder)
    nodules = {patient: _nodules(patient, search) for patient in patients}
    if not any(nodules.values()):
        return None
    search.skipped += [patient for patient in patients if not nodules[patient]]
    return [case for patient in patients for nodule in nodules[patient] for case in _slices(nodule, search)]


def _nodules(patient: Path, search: Search) -> list[Path]:
    folders = (folder for folder in search.subfolders(patient) if re.fullmatch(r"nodule-\d+", folder.name))
    return sorted((folder for folder in folders if (folder / "images").is_dir()), key=_number)


def _slices(nodule: Path, search: Search) -> list[Case]:
    patient_id = nodule.parent.name
    group = f"{patient_id}_{nodule.name}"
    raters = [nodule / f"mask-{rater}" for rater in range(_RATERS)]
    present = {rater: {entry.name for entry in search.entries(rater)} for rater in raters}
    has_masks = any(present.values())
    cases = []
    for image in sorted(search.files(nodule / "images"), key=_number):
        if image.suffix.lower() != ".png":
            search.skipped.append(image)
            continue
        missing = [rater / image.name for rater in raters if search.labelled and image.name not in present[rater]]
        cases.append(
            Case(
                case_id=f"{group}_{image.stem}",
                patient_id=patient_id,
                images=(image,),
                labels=tuple(rater / image.name for rater in raters) if has_masks else (),
                group=group,
                problem=f"The mask {missing[0]} does not exist. Restore it, or remove the slice." if missing else None,
            )
        )
    return cases


def _number(path: Path) -> tuple[int, str]:
    """Puts slice-9 before slice-10."""
    return len(path.name), path.name
