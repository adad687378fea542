"""Tests that may be looked at after every patient: for drift without labels, and for broken promises with them."""

from uqmed.monitoring.drift import ALARM_LEVEL
from uqmed.monitoring.stream import Arrival, Stream, arrivals_among
