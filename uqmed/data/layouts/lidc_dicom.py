"""LIDC-IDRI as TCIA ships it: CT series in any folders, and XML files that name the series that they annotate."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from uqmed.data.case import Case
from uqmed.data.layouts.folder_tree import series_cases
from uqmed.data.search import Search
from uqmed.errors import InputError, listed
from uqmed.io.lidc_xml import annotated_series, is_lidc_xml, read_outlines
from uqmed.io.scan import DicomSeries, NoduleSlice

NAME = "LIDC series with XML"


def find(search: Search) -> list[Case] | None:
    if not search.folder.is_dir():
        return None
    found = search.images(search.folder)
    cts = [source for source in found.sources if isinstance(source, DicomSeries) and source.modality == "CT"]
    xmls = list(filter(is_lidc_xml, found.skipped))
    if not cts or not xmls:
        return None
    scans, broken = series_cases(cts, dict(found.broken), search)
    annotations = defaultdict(list)
    for xml in xmls:
        try:
            annotations[annotated_series(xml, search.limits)].append(xml)
        except InputError as error:
            broken[xml] = str(error)

    cases, without_nodule = [], []
    for scan, series in zip(scans, cts, strict=True):
        try:
            own = [scan] if scan.problem else _nodule_cases(scan, series, annotations[series.series_uid], search)
        except InputError as error:
            own = [replace(scan, problem=search.pseudonyms.scrub(str(error)))]
        cases += own
        without_nodule += [] if own else [scan.case_id]
    if without_nodule:
        search.notes.append(f"Left out for want of a nodule of 3 mm or more: {listed(without_nodule)}.")
    for path, reason in sorted(broken.items()):
        name = search.pseudonyms.unreadable(path)
        cases.append(Case(name, name, (path,), problem=search.pseudonyms.scrub(reason)))

    used = {*broken, *(xml for series in cts for xml in annotations[series.series_uid])}
    search.skipped += [path for path in found.skipped if path not in used]
    for source in sorted(set(found.sources) - set(cts), key=str):  # such as LIDC's radiographs
        search.skipped += source.files if isinstance(source, DicomSeries) else [source]
    return cases


def _nodule_cases(scan: Case, series: DicomSeries, xmls: list[Path], search: Search) -> list[Case]:
    from uqmed.io.lidc_nodules import locate_nodules  # which imports pydicom

    if not xmls:
        raise InputError(f"No XML file annotates {scan.case_id}. Add it, or list the nodules in a dataset.csv.")
    for xml in xmls:
        search.pseudonyms.hide(xml, f"the XML file of {scan.case_id}")
    # The separate archive of all XML files holds some series twice, and not always alike.
    xmls = [xml for xml in xmls if xml.parent == series.files[0].parent] or xmls
    outlines, *others = {read_outlines(xml, search.limits) for xml in xmls}
    if others:
        raise InputError(f"{len(xmls)} XML files annotate {scan.case_id} differently. Put one beside its slices.")
    cases = []
    for number, nodule in enumerate(locate_nodules(series, outlines, xmls[0]) if outlines else []):
        name = f"{scan.case_id}_nodule-{number}"
        if not search.labelled:
            cases.append(replace(scan, case_id=name, group=name, position=nodule.position()))
            continue
        if search.whole_nodules:
            stack = NoduleSlice(series, (number, nodule.position()), xmls[0], is_stack=True)
            cases.append(Case(name, scan.patient_id, (stack,), (replace(stack, is_label=True),)))
            continue
        for j, k in enumerate(nodule.slices):
            patch = NoduleSlice(series, (number, nodule.position(k)), xmls[0])
            masks = replace(patch, is_label=True)
            cases.append(Case(f"{name}_slice-{j}", scan.patient_id, (patch,), (masks,), group=name))
    return cases
