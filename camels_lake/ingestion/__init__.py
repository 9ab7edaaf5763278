"""Converting the release's files into a lake.

`ingest.py` leads through the steps. `request.py` finds the selected runs in the source,
`planning/` decides what each run needs, `conversion/` writes each product into a new data folder,
and `publish.py` commits that folder to the log, which makes it visible. `membership.py` then
assigns particles to halos.
"""
