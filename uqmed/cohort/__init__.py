"""A cohort's mean volumes, from its predictions and a few labelled patients."""

from uqmed.cohort.table import COHORT_FILE, cohort_table, write_cohort_table
from uqmed.cohort.volumes import read_volumes
