"""Training sets for parameter inference, their PyTorch loaders, and baseline models."""

import lazy_loader

# Names are imported on first use, so that only the loaders and the baselines need PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
