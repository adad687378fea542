"""The ways that a data set can lie in a folder.

A layout is a module with a ``NAME`` and a function ``find(search)``, which gives the cases, or None if the folder is
not of its kind.
"""

from uqmed.data.layouts import (
    bids,
    class_folders,
    dataset_csv,
    decathlon,
    folder_tree,
    isic,
    ixi,
    lidc_dicom,
    lidc_patches,
    medmnist,
    totalsegmentator,
)

LAYOUTS = (
    *(dataset_csv, decathlon, bids, totalsegmentator),
    *(ixi, lidc_patches, isic, medmnist, lidc_dicom, class_folders, folder_tree),
)
