"""The baseline models of the CAMELS papers, which need the extra `learn`.

The attribute names of their torch modules are the keys of saved weights, so renaming one makes
earlier models unreadable.
"""

from camels_lake.errors import require_extra

_LIBRARIES = "torch gpytorch optuna pytorch_lightning safetensors sklearn torch_geometric zuko"

require_extra("learn", "Training or using a baseline", *_LIBRARIES.split())
