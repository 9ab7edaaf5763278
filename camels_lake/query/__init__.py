"""Selections of runs and snapshots, and lazy sweeps over them."""
