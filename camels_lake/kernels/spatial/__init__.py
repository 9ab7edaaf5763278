"""Finding particles by position: the cell order, cutouts, and the search for nearest neighbours."""
