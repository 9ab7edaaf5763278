"""The stored products of a selection as lazy objects: particles, catalogs and merger trees."""
