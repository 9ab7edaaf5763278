"""The lake's on-disk format, which docs/format.md specifies.

`storage` and `backends` give access to files in a folder, in a bucket or on a web server. `arrays`
and `tables` read and write Zarr data. A `manifest` describes the files of one stored product, and
the commit `log` says which stored products exist.
"""
