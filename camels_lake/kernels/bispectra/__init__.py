"""Bispectra: sums over closed triangles of Fourier modes, as array operations for any device."""
