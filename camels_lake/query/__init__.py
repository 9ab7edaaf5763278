"""Querying a lake: `Lake`, its selections of runs and snapshots, and the lazy results it gives."""
