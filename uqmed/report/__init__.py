"""One offline HTML page about a run, and its plots as files."""

from uqmed.report.page import render_report
from uqmed.report.plots import write_figures
from uqmed.report.previews import Previews
