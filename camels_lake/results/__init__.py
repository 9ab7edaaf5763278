"""How statistics are declared, and how their results are keyed, cached and kept.

`evaluate.py` is the entry point: it returns the result of one statistic for one box.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
