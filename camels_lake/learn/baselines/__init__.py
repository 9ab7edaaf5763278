"""The four baselines of the CAMELS papers. They need the extra `learn`."""

from camels_lake.errors import require_extra

_NEEDED = "torch gpytorch optuna pytorch_lightning safetensors sklearn torch_geometric zuko"

require_extra("learn", "Training or using a baseline", *_NEEDED.split())
