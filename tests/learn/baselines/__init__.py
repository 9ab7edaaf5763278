"""Tests of the loaders and baselines, which need the extra `learn`."""
