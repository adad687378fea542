"""The demo's simulated cohorts: abdominal CTs with named organs, and T1 and T2 brain slices."""

from uqmed.demo.abdomen import FAILURES, write_abdomens
from uqmed.demo.cohort import write_cohort
