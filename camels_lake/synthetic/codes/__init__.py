"""How each simulation code stores the model's particles: names, units, order and file layout.

Each module states one code's conventions without the tables in `catalogs/` that the readers use, so
that reading a synthetic file back is a test of those tables.
"""
