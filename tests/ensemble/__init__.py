"""Tests of `cl.ensemble`."""
