"""Looking after an existing lake: verifying it, freeing space, and migrating it."""
