"""Tests of `cl.learn`."""
