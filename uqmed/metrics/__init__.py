"""Accuracy, calibration and failure detection, from statistics that add up over cases."""
