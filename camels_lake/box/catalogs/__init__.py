"""Read halo catalogs, of one box or of many at once, and choose among their rows."""
