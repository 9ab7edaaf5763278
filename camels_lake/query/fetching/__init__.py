"""What a query does if its lake has a source: planning its fetches, and making them."""
