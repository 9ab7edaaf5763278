"""Copying a user's function by value, so that what is fingerprinted is what runs."""
