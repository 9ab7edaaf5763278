"""Selections of runs and snapshots in a lake, and the boxes that they stand for."""
