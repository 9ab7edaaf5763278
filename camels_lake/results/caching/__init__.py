"""The cache of results: looking up and storing, file paths, eviction and clean-up."""
