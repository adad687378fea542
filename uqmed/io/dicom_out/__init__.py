"""DICOM out: objects that join the study and frame of reference of the series that they were computed from."""

from uqmed.io.dicom_out.parametric_map import write_parametric_map
from uqmed.io.dicom_out.segmentation import with_decisions, write_segmentation
from uqmed.io.dicom_out.structure_set import write_structure_set
from uqmed.io.dicom_out.synthetic_mr import write_synthetic_mr
