"""camels_lake and its peers, side by side on the same files: `make benchmark`."""
