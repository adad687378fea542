"""What a data folder holds, before any image is read."""

from dataclasses import dataclass, field
from pathlib import Path

from uqmed.io.scan import Source
from uqmed.structures import Structures

SPLITS = ("train", "val", "calibration", "test")


@dataclass(frozen=True)
class ClassList:
    """The classes of a data set, in the order of a network's outputs."""

    names: tuple[str, ...]
    multi_label: bool  # a case can have several, or none


@dataclass(frozen=True)
class Case:
    """One input of a network, with whatever is known about it."""

    case_id: str
    patient_id: str
    images: tuple[Source, ...]  # one per modality
    labels: tuple[Source, ...] = ()  # one per rater
    split: str | None = None
    # Who the patient is in any run, where the data says. It may be DICOM's PatientID, so it is never written.
    person: str | None = field(default=None, repr=False)
    site: str | None = None
    group: str | None = None  # the object that several cases show, as the slices of one nodule do
    prediction: Path | None = None
    folds: tuple[Path, ...] = ()  # what further folds or models predicted
    has_image: bool = True  # else ``images`` holds the prediction, which gives only a grid
    position: tuple[float, float, float] | None = None  # LPS millimetres
    problem: str | None = None  # why the case cannot be read, where the listing already shows it
    is_first_label_reference: bool = False  # else it is the raters' consensus
    naming: Structures | None = field(default=None, repr=False)  # what the data set calls its label values
    prediction_naming: Structures | None = field(default=None, repr=False)  # where the predictions have their own
    classes: tuple[str, ...] | None = None  # in place of ``labels``, where the label is of the whole image
    class_list: ClassList | None = None  # the data set's

    @property
    def sources(self) -> tuple[Source, ...]:
        return *self.images, *self.labels, *self.predictions

    @property
    def predictions(self) -> tuple[Path, ...]:
        return (self.prediction, *self.folds) if self.prediction else ()


@dataclass(frozen=True)
class Cohort:
    """The cases of a folder, the layout that they were found in, and the files that were passed over."""

    cases: tuple[Case, ...]
    layout: str
    skipped: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    is_cross_validation: bool = False  # each prediction is of the one fold that did not learn from its case

    def select(self, split: str) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.split == split)
