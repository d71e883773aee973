"""Calibration, experiments, reports and the command line."""
