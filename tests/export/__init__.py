"""Tests of the exports to other formats."""
