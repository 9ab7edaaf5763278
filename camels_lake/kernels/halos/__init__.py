"""Loops over halo members, particle IDs and merger trees."""
