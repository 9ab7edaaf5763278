"""The release's own layout and formats. Files are only ever opened for reading."""
