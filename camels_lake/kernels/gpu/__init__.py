"""The same kernels on an NVIDIA GPU. Importing these modules needs CuPy."""
