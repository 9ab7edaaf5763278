"""Ingestion on demand: what a lake's source offers, and fetching what a box lacks from it."""
