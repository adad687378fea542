"""The demo's simulated cohort of T1 and T2 brain slices."""

from uqmed.demo.cohort import write_cohort
