"""Find, check and read the source files of each product."""
