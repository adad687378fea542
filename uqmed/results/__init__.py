"""An output folder that is used day after day: its ids, rows and maps. Nothing here knows of engines or models."""

from uqmed.results.folder import EVALUATE, INFER, Results, names_in_use
from uqmed.results.records import Input, Row
