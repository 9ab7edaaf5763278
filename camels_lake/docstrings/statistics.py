"""Options that statistics share with each other, and with the methods of `Lake`."""

POWER_SPECTRUM = """
"""

MAPS = """
"""

GRIDS = """
"""
