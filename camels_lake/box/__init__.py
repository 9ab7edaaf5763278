"""Read one run at one output, at once and without Dask.

The names that this package exports are all that a statistic may use to read data. Its modules are
private, and each imports only from those listed after it:

- `box`: the class `Box`, the entry to everything else.
- `particles/`, `trees/`, `published`, `star_formation_log`: the readers of each kind of data.
- `catalogs/`: halo catalogs, which particles and trees also use.
- `tracing`, `reader`: access to the stored files, and the record of what a result depends on.
- `derived_fields`, `physics`, `field_names`: the formulas and names of fields.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
