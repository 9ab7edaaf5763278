"""Training sets for inference, their PyTorch loaders, and baselines."""

import lazy_loader

# Lazy, so that only the loaders and the baselines need torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
