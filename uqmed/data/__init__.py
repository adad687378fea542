"""Folders to cases and splits."""

from uqmed.data.case import SPLITS, Case, Cohort
from uqmed.data.find import find_cases
from uqmed.data.load import LoadedCase, case_hash, load_case
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.data.splits import assign_splits
from uqmed.io import content_hash
