"""Mass functions and scaling relations, which read halo catalogs and no particles."""
