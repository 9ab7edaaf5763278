"""Write the synthetic model in each of the release's file formats."""
