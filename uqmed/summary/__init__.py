"""From a table with a row for each case to all that a run has found. Nothing here knows of engines or files."""

from uqmed.summary.findings import Findings, Promise
from uqmed.summary.guarantees import promises
from uqmed.summary.table import measure, summarise
