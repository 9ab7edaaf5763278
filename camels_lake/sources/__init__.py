"""Find and read the release's files, on disk or on a web server. Nothing here modifies them.

`formats` reads HDF5 and text in general, `products` has a reader for each product, and `web`
fetches files over HTTP. The readers of products other than snapshots have three steps: `find_*`
lists the files, `probe_*` reads only a header, and `read_*` returns the tables.
"""
