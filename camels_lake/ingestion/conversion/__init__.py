"""Writing source files into new data folders, which stay invisible until they are committed."""
