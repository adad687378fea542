"""LIDC cut into patches: ``LIDC-IDRI-0001/nodule-0/{images,mask-0,…,mask-3}/slice-0.png``."""

import re
from itertools import pairwise
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.search import Search
from uqmed.io.scan import PatchStack, first_file

NAME = "LIDC patches"
_RATERS = 4


def find(search: Search) -> list[Case] | None:
    patients = [search.folder] if _nodules(search.folder, search) else search.subfolders(search.folder)
    nodules = {patient: _nodules(patient, search) for patient in patients}
    if not any(nodules.values()):
        return None
    search.skipped += [patient for patient in patients if not nodules[patient]]
    stacks = [_slices(nodule, search) for patient in patients for nodule in nodules[patient]]
    if search.whole_nodules:
        return [_whole(slices) for slices in stacks if slices]
    return [case for slices in stacks for case in slices]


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


def _whole(slices: list[Case]) -> Case:
    columns = [tuple(map(first_file, files)) for files in zip(*(case.sources for case in slices), strict=True)]
    image, *masks = (PatchStack(files[0].parent, files, is_label=bool(place)) for place, files in enumerate(columns))
    problem = next((case.problem for case in slices if case.problem), None)
    numbers = [int(number) for path in image.files for number in re.findall(r"\d+$", path.stem)]
    if gaps := [number + 1 for number, after in pairwise(numbers) if after != number + 1]:
        problem = f"{image.whole} lacks slice {gaps[0]}, so the nodule is not whole. Restore it, or remove the nodule."
    return Case(str(slices[0].group), slices[0].patient_id, (image,), tuple(masks), problem=problem)


def _number(path: Path) -> tuple[int, str]:
    """Puts slice-9 before slice-10."""
    return len(path.name), path.name
