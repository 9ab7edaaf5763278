"""The CAMELS simulations as a Zarr lake, with lazy statistics across runs."""

import lazy_loader

# Names resolve on first use, from __init__.pyi, so that importing the package costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
