"""Copying a user's function by value, so that the code that runs is the code in the cache key."""
