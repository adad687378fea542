"""An output folder that is used day after day: its ids, rows and maps. Nothing here knows of engines or models."""

from uqmed.results.folder import (
    CASES_FILE,
    EVALUATE,
    INFER,
    METRICS_FILE,
    REPORT_FILE,
    TABLE_FILES,
    Results,
    inferred_rows,
    names_in_use,
    private_folder,
)
from uqmed.results.live import LiveResults
from uqmed.results.naming import name_cases, name_sample
from uqmed.results.table import FORMAT_VERSION
