"""TODO."""

BLOCK_BYTES = 128 << 20  # of one thread's particles in flight
