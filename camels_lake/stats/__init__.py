"""The built-in statistics. Each is a function of one `Box`, which `Lake.apply` runs over many.

The subpackages group them by subject: `clustering` (power spectra), `imaging` (maps and grids),
`catalogs` (mass functions and relations), `gas` (sums over a whole box) and `halos` (a row for
each halo).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
