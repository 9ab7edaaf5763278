"""Parameters of the calls that read particles."""

SPECIES = """
"""

UNITS = """
"""
