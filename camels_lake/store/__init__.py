"""The lake's format, as docs/format.md describes it."""
