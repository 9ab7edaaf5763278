"""Recording the inputs of a query, and checking later whether they have changed."""
