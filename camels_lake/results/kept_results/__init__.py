"""Kept results: those that are stored for good because their input data was dropped."""
