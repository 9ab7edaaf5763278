"""Declaring a statistic, giving it its options, and making the cache keys of a call."""
