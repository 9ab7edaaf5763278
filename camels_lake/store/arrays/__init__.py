"""Sharded Zarr arrays: their encoding, their metadata, and our own reader and writer of them."""
