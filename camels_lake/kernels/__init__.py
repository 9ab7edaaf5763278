"""Numerical code on plain arrays, mostly compiled by Numba. It knows no Dask, Zarr or units.

A kernel changes an argument only if its docstring says that the argument is an output.
"""
