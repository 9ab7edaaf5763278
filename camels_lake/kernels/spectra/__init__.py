"""Painting particles on a mesh, and measuring its power spectrum."""
