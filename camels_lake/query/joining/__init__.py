"""Joining the results of several suites and volumes along the dimensions `suite` and `volume`."""
