"""Following statistics and particles along the main branches of merger trees."""
