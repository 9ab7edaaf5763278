"""Deciding what to convert: which files a run has, their output numbers, and its parameters."""
