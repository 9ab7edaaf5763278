"""Read HDF5 and text files, whichever product they belong to."""
