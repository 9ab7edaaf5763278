"""Histograms and sums over many rows, each in one pass."""
