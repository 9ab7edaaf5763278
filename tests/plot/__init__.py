"""Tests of `cl.plot`."""
