"""The four baselines of the CAMELS papers. They need the extra `learn`."""

from importlib.util import find_spec

from camels_lake.errors import LakeError, listing

_NEEDED = "torch gpytorch optuna pytorch_lightning safetensors sklearn torch_geometric zuko"


class MissingExtraError(LakeError, ImportError):
    """The libraries of the baselines are not installed."""


if _missing := [name for name in _NEEDED.split() if find_spec(name) is None]:
    raise MissingExtraError(
        f"The baselines need {listing(_missing)}. In the project's folder, run "
        '`pip install ".[learn]"`; for a certain build of PyTorch, install that first.'
    )
