"""Projected maps and three-dimensional grids of particle fields."""
