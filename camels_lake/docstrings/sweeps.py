"""Parameters of the calls that compute a result for every box of a selection."""

MISSING = """
"""

ERRORS = """
"""

RECORD_DEVICE = """
"""
