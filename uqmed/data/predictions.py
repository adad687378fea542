"""Pairing a folder of another program's outputs with a data set's cases, by name."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from uqmed.data.case import Case, Cohort
from uqmed.data.naming import file_named, find_naming
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.data.search import Search
from uqmed.data.text_files import read_json
from uqmed.errors import InputError, counted, listed
from uqmed.io.formats import is_plain, stem
from uqmed.io.masks import mask_files
from uqmed.io.outputs import is_array_file
from uqmed.io.scan import first_file

FOLD = re.compile(r"(fold|model)[_-]?(\d+|all)", re.IGNORECASE)
_TOO_MANY_TO_BE_PERFECT = 9  # cases; fewer get no bound by default
COPIED_REFERENCES = (
    "Every prediction equals its reference, so any mask would be promised to be perfect. "
    "Give the model's own outputs, as they were before anyone corrected them."
)
_Outputs = dict[str, Path]  # by name


def are_all_copies(perfect: int, cases: int) -> bool:
    """``perfect`` of the cases have a prediction that equals the reference."""
    return perfect >= max(cases, _TOO_MANY_TO_BE_PERFECT)


def doubt_about_copies(perfect: int, cases: int) -> list[str]:
    """Only the user knows whether such a mask was approved as it is, or never looked at."""
    doubt = (
        f"The reference equals the prediction in every voxel in {perfect} of {cases} labelled cases. If nobody has "
        "checked those, they make the model seem better than it is: calibrate without them."
    )
    return [doubt] if perfect >= max(2, cases / 10) else []


def with_predictions(cohort: Cohort, folder: Path, search: Search) -> Cohort:
    """Cases without a prediction are left out. A split that only set the predicted ones apart is forgotten."""
    if not folder.is_dir():
        raise InputError(f"--prediction_dir {folder} is no folder. Give the one that holds the outputs.")
    folder = _results_folder(folder, search)
    inputs = [case for case in cohort.cases if case.labels or not first_file(case.images[0]).is_relative_to(folder)]
    deployed, members, is_cross_validation = _sorted_outputs(folder, inputs, search)
    if not inputs:  # the outputs are all that there is
        ids = {path: name for name, path in deployed.items()}
        ids |= search.ids(ids) if search.holds_dicom(folder) else {}
        deployed |= {name: path for path, name in ids.items()}
        inputs = [Case(name, name, (path,), has_image=False) for path, name in ids.items()]
    naming, inputs = find_naming([folder], search), _with_modalities(inputs, deployed)
    cases = [
        replace(_paired(case, name, deployed, members, search), prediction_naming=naming)
        for case in inputs
        if (name := next((name for name in output_names(case) if name in deployed), None))
    ]
    if not cases:
        found = "" if search.holds_dicom(folder) else listed(_outputs(folder, search), most=3)
        raise InputError(
            f"No output in {folder}{f' ({found})' if found else ''} is named after a case "
            f"({listed((case.case_id for case in cohort.cases), most=3)}). Check the folder, or add a dataset.csv."
        )
    if len({case.prediction for case in cases}) < len(cases):
        raise InputError(f"An output in {folder} fits several cases. Name each after its case_id.")
    if search.labelled and any(case.prediction in case.labels for case in cases):
        search.problems.append(f"--prediction_dir {folder} holds the references themselves. Give the model's outputs.")
    paired, notes = {case.case_id for case in cases}, []
    if without := [case.case_id for case in inputs if case.case_id not in paired]:
        notes.append(f"Left out for want of a prediction: {counted(len(without), 'case')} ({listed(without)}).")
    if learnt := _learnt(cases, folder, search) if search.labelled and not is_cross_validation else set():
        cases = [case for case in cases if case.case_id not in learnt]
        if not cases:
            raise InputError(
                f"The outputs in {folder} are nnU-Net's for its own training cases, on which it seems better than it "
                "is. Give its results folder, with fold_0 to fold_4, or predict patients in imagesTs and labelsTs."
            )
        notes.append(f"Left out, as nnU-Net was trained on them: {counted(len(learnt), 'case')} of imagesTr.")
    elif search.labelled and not is_cross_validation:
        notes += _doubt_about_training_cases(cases, folder)
    if is_cross_validation:
        notes.append(
            "Each prediction is of one fold, so the guarantees are for single folds, and not for their ensemble."
        )
    if len({case.split for case in cases}) == 1:
        cases = [replace(case, split=None) for case in cases]
    return replace(cohort, cases=tuple(cases), notes=(*cohort.notes, *notes), is_cross_validation=is_cross_validation)


def _with_modalities(cases: list[Case], outputs: _Outputs) -> list[Case]:
    """In a plain folder, ``a_0000`` and ``a_0001`` are one case of nnU-Net's if its output is named ``a``."""
    by_name: dict[Path, list[tuple[Path, Case]]] = defaultdict(list)
    for case in cases:
        if len(case.images) > 1 or case.labels or not isinstance(path := case.images[0], Path):
            continue
        if (parts := re.fullmatch(r"(.+)_0\d{3}", stem(path))) and parts[1] in outputs and stem(path) not in outputs:
            by_name[path.with_name(parts[1])].append((path, case))
    joined: dict[str, Case | None] = {}
    for files in by_name.values():
        paths, (first, *others) = zip(*sorted(files, key=lambda file: file[0]), strict=True)
        if [int(stem(path)[-4:]) for path in paths] == [*range(len(paths))]:
            joined |= {first.case_id: replace(first, images=paths)} | dict.fromkeys(one.case_id for one in others)
    return [one for case in cases if (one := joined.get(case.case_id, case))]


def _learnt(cases: list[Case], folder: Path, search: Search) -> set[str]:
    """The training cases' ids. Beside its outputs, nnU-Net copies the description of the data that it learnt from."""
    if not all((folder / name).is_file() for name in ("predict_from_raw_data_args.json", "dataset.json")):
        return set()
    description = read_json(folder / "dataset.json", search.limits)
    places = {case.case_id: first_file(label).parent for case in cases for label in case.labels[:1]}
    own = {
        place
        for place in set(places.values())
        if place.name == "labelsTr"
        and (path := file_named("dataset.json", place.parent, search))
        and read_json(path, search.limits) == description
    }
    return {case_id for case_id, place in places.items() if place in own}


def _doubt_about_training_cases(cases: list[Case], folder: Path) -> list[str]:
    """Outputs that were copied elsewhere no longer show what their network has learnt from."""
    fold = FOLD.fullmatch(folder.parent.name) if folder.name == "validation" else None
    if fold and fold[2] == "all":
        raise InputError(f"nnU-Net's fold_all has learnt from the cases in {folder}. Predict other patients with it.")
    count = sum(first_file(label).parent.name == "labelsTr" for case in cases for label in case.labels[:1])
    doubt = f"labelsTr gives {counted(count, 'case')}. If the network learnt from those, the promises are too bold."
    return [doubt] if count and not fold else []


def _sorted_outputs(folder: Path, cases: list[Case], search: Search) -> tuple[_Outputs, list[_Outputs], bool]:
    """The deployed ones, those of each fold, and whether the deployed ones are the folds' validations."""
    wanted = {name for case in cases for name in output_names(case)}

    def outputs(place: Path) -> _Outputs:
        """nnU-Net keeps plots and summaries among its results."""
        return {name: path for name, path in _outputs(place, search).items() if name in wanted or not wanted}

    folds, deployed = _folds(folder, search), outputs(folder)
    if not deployed and any(validations := [outputs(fold / "validation") for fold in folds]):
        return _each_once(validations, folder), [], True
    members = [*filter(None, map(outputs, folds))]
    if members and not deployed:
        raise InputError(
            f"{folder} holds only each fold's outputs. Put the deployed ones, such as their ensemble's, in it."
        )
    return deployed, members, False


def _paired(case: Case, name: str, deployed: _Outputs, members: list[_Outputs], search: Search) -> Case:
    path, folds = deployed[name], tuple(outputs[name] for outputs in members if name in outputs)
    if name != case.case_id and (is_pseudonym(case.case_id) or search.is_private(path)):
        for private in (path, *folds):
            search.pseudonyms.hide(private, f"the prediction of {case.case_id}")
    lacks = "A fold has no output for this case. Add it." if len(folds) < len(members) else None
    images = case.images if case.has_image else (path,)
    return replace(case, images=images, prediction=path, folds=folds, problem=case.problem or lacks)


def _folds(folder: Path, search: Search) -> list[Path]:
    """nnU-Net's ``fold_all`` has learnt from the cases that it validates on."""
    return [one for one in search.subfolders(folder) if (fold := FOLD.fullmatch(one.name)) and fold[2] != "all"]


def _results_folder(folder: Path, search: Search) -> Path:
    """nnU-Net keeps one below a data set's for each configuration."""
    configurations = [one for one in search.subfolders(folder) if "__" in one.name and _folds(one, search)]
    if len(configurations) > 1:
        raise InputError(f"{folder} holds several models ({listed(one.name for one in configurations)}). Name one.")
    return configurations[0] if configurations else folder


def _outputs(folder: Path, search: Search) -> _Outputs:
    """By name: probabilities where there are any, else a label map, else a folder of masks."""
    found = defaultdict(list)
    for path in search.files(folder):
        if is_plain(path) or path.suffix.lower() == ".dcm":
            found[stem(path)].append(path)
    for path in search.subfolders(folder):
        if not FOLD.fullmatch(path.name) and path.name != "validation" and path.name not in found:
            found[path.name] = [one for one in (path / "segmentations", path) if mask_files(one)][:1]
    chosen = {name: [*filter(is_array_file, paths)] or paths for name, paths in found.items() if paths}
    if several := [name for name, paths in chosen.items() if len(paths) > 1]:
        raise InputError(f"{folder} holds several outputs named {several[0]!r}. Keep one.")
    return {name: paths[0] for name, paths in chosen.items()}


def _each_once(validations: list[_Outputs], folder: Path) -> _Outputs:
    outputs = {name: path for fold in validations for name, path in fold.items()}
    if len(outputs) < sum(map(len, validations)):
        raise InputError(f"A case stands in the validation of several folds in {folder}. Name one fold's validation.")
    return outputs


def output_names(case: Case) -> list[str]:
    """What its prediction may be called."""
    image = first_file(case.images[0])
    stems = [re.sub(r"_0000$", "", stem(image)), *(stem(first_file(label)) for label in case.labels[:1])]
    return [case.case_id, *stems, image.parent.name, image.parent.parent.name * (not is_plain(image))]
