"""Power spectra of particles, of halos and of ready-made grids."""
