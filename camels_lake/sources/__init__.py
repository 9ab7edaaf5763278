"""Find and read the release's files, on disk or on a web server. Nothing here modifies them.

Every file is reached through a `FileSystem` (`filesystem.py`), and every product through a
`ProductReader` (`readers.py`). `formats` reads HDF5 and text in general, `products` has the
readers' functions, and `web` is the file system of a web server.
"""
