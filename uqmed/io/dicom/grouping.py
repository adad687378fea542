"""Sorting DICOM files into series."""

from collections import defaultdict
from pathlib import Path

from pydicom import Dataset, uid

from uqmed.errors import InputError
from uqmed.io.dicom.datasets import frame_count, read_header, silenced
from uqmed.io.dicom.volumes import Place, volumes_among
from uqmed.io.refusals import reading
from uqmed.io.scan import DicomSeries
from uqmed.io.tree import FoundImages, list_tree

TOMOGRAPHIC = ("CT", "MR", "PT")  # modalities whose images always have a position
PROJECTIONS = ("CR", "DX", "MG", "IO", "PX")  # those whose single frames are no slices, even if they have one
LABEL_MAP_SEGMENTATION = "1.2.840.10008.5.1.4.1.1.66.7"
STRUCTURE_CLASSES = (uid.SegmentationStorage, LABEL_MAP_SEGMENTATION, uid.RTStructureSetStorage)


class Instance:
    """As much of a file's header as grouping needs."""

    def __init__(self, path: Path) -> None:
        with reading(path), silenced():
            header = read_header(path)
            keywords = ("SeriesInstanceUID", "PatientID", "Modality", "SOPInstanceUID")
            self.series_uid, self.patient_id, self.modality, self.uid = (str(header.get(k) or "") for k in keywords)
            sop_class = uid.UID(header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID") or "")
            self.path, self.has_pixels, self.is_slice = path, "Rows" in header, _is_slice(header)
            self.is_whole_volume = frame_count(header) > 1 and "ConcatenationUID" not in header
            self.is_localizer = "LOCALIZER" in (header.get("ImageType") or ())
            self.place = Place.of(path, header)
            # Where an anonymiser has emptied the UIDs, this tells the series of a folder apart.
            self.kind = path.parent, self.modality, str(header.get("Rows")), str(header.get("Columns"))
            self.series_number = str(header.get("SeriesNumber"))
        self.is_structure = sop_class in STRUCTURE_CLASSES or self.modality in ("SEG", "RTSTRUCT")
        # Known to be something else than a scan. A damaged file is not known to be anything.
        is_other_class = sop_class.type == "SOP Class" and "Image Storage" not in sop_class.name
        is_private_object = sop_class.is_private and bool(self.series_uid) and not self.has_pixels
        is_page = "Secondary Capture" in sop_class.name and self.modality in TOMOGRAPHIC and not self.is_slice
        self.is_stray = self.is_structure or is_other_class or is_private_object or (is_page and self.has_pixels)


def group_series(found: FoundImages) -> list[DicomSeries]:
    """The series among the DICOM files. Strays, and files that are too damaged to tell, are noted in ``found``."""
    groups: dict[object, list[Instance]] = defaultdict(list)
    instances = []
    for path in sorted(set(found.dicom_files)):
        try:
            instances.append(Instance(path))
        except InputError as error:
            found.broken.append((path, str(error)))
    with_uids = {instance.kind for instance in instances if instance.series_uid}
    for instance in instances:
        if instance.is_stray:
            found.skipped.append(instance.path)
        elif not instance.series_uid and (not instance.has_pixels or instance.kind in with_uids):
            found.broken.append((instance.path, _damage(instance.path)))
        elif instance.has_pixels and not instance.is_slice and instance.modality not in TOMOGRAPHIC:
            groups[instance.path].append(instance)  # each radiograph or photograph stands alone
        else:
            groups[instance.series_uid or (instance.kind, instance.series_number), instance.patient_id].append(instance)
    series = []
    for members in groups.values():
        if not any(member.has_pixels for member in members):
            found.broken += [(member.path, _damage(member.path)) for member in members]
            continue
        # Some scanners put an overview into a series.
        volumes = volumes_among(
            [member.place for member in members if not member.is_localizer] or [m.place for m in members]
        )
        found.skipped += {member.path for member in members} - {path for paths in volumes for path in paths}
        series += [_as_series(members[0], paths) for paths in volumes]
    return series


def series_at(source: Path | DicomSeries) -> DicomSeries:
    """The one series of a folder, or the series that a file forms with its neighbours."""
    if isinstance(source, DicomSeries):
        return source
    if source.is_dir():
        series = group_series(found := list_tree(source))
    else:
        instance = Instance(source)
        if instance.is_structure or (instance.is_stray and not instance.has_pixels):
            kind = "a set of structures" if instance.is_structure else "a DICOM object"
            raise InputError(f"{source} is {kind}, not an image. Name the scan that it belongs to.")
        if instance.is_stray or instance.is_whole_volume or (instance.has_pixels and not instance.is_slice):
            return _as_series(instance, [source])
        found = FoundImages(dicom_files=[source, *list_tree(source.parent, enter=lambda folder: False).dicom_files])
        identity = instance.series_uid, instance.patient_id
        series = [each for each in group_series(found) if (each.series_uid, each.patient_id) == identity]
        series = [each for each in series if source in each.files] or series  # it may be a copy that was left out
    if found.broken:  # it may be the first or last slice, which would leave no gap
        raise InputError(found.broken[0][1])
    if not series:
        raise InputError(f"{source} holds no DICOM series. Name an image file, or the folder of one series.")
    if len(series) > 1:
        raise InputError(
            f"{source} holds {len(series)} DICOM series. Name the folder, or one file, of a single series."
        )
    return series[0]


def structure_file(source: Path | DicomSeries) -> Path | None:
    """The SEG or RTSTRUCT file that a source is, or that a folder holds as its only DICOM file."""
    if isinstance(source, DicomSeries):
        paths = list(source.files)
    else:
        paths = list_tree(source).dicom_files if source.is_dir() else [source]
    return paths[0] if len(paths) == 1 and Instance(paths[0]).is_structure else None


def is_picture(header: Dataset) -> bool:
    return frame_count(header) == 1 and not _is_slice(header) and header.get("Modality") not in TOMOGRAPHIC


def _is_slice(header: Dataset) -> bool:
    has_position = bool(header.get("ImagePositionPatient")) and header.get("Modality") not in PROJECTIONS
    return has_position or "PerFrameFunctionalGroupsSequence" in header


def _as_series(first: Instance, paths: list[Path]) -> DicomSeries:
    return DicomSeries(tuple(paths), first.series_uid, first.patient_id, first.modality)


def _damage(path: Path) -> str:
    return f"{path} is truncated or damaged, so a DICOM series may lack a slice. Export it again, or remove it."
