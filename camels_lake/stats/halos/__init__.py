"""Statistics with a row for each halo: aperture sums, profiles, stamps and matches."""
