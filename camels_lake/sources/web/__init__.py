"""List and download the files of a source that is on a web server."""
