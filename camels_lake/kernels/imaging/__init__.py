"""Depositing smoothed particles in maps and grids. Start with `project.py` and `voxels.py`."""
