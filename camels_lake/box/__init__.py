"""One run at one snapshot, read eagerly and free of Dask.

The names of this package are all that a statistic may use to read. Its modules are private.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
