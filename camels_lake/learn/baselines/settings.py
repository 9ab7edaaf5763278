"""Each model's settings and their defaults."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from camels_lake import limits
from camels_lake.errors import UsageError, check_choice

Count = Annotated[int, Meta(ge=1)]
Several = Annotated[int, Meta(ge=2)]
Rate = Annotated[float, Meta(gt=0, le=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=limits.MODEL_SEED.most)] = 0


class Training(Settings, frozen=True, kw_only=True):
    epochs: Count = 300
    patience: Count = 20
    batch: Several = 64
    rate: Rate = 2e-3
    decay: Share = 1e-2


class Cyclic(Training, frozen=True, kw_only=True):
    lowest_rate: Rate = 1e-9
    cycle: Count = 500


class Flow(Training, frozen=True, kw_only=True):
    components: Count | None = None
    width: Count = 32
    layers: Count = 1
    members: Count = 5


class Perceptron(Training, frozen=True, kw_only=True):
    components: Count | None = None
    width: Count = 64
    layers: Count = 2
    dropout: Share = 0.1


class Forest(Settings, frozen=True, kw_only=True):
    components: Count | None = None
    trees: Annotated[int, Meta(ge=50)] = 200
    leaf: Count = 5


class Convolutional(Cyclic, frozen=True, kw_only=True):
    epochs: Count = 200
    patience: Count = 200
    batch: Several = 128
    rate: Rate = 1e-3
    decay: Share = 1e-4
    width: Count = 8
    dropout: Share = 0.2
    padding: Literal["zeros", "circular"] = "zeros"


class GnnSettings(Cyclic, frozen=True, kw_only=True):
    patience: Count = 300
    batch: Several = 16
    rate: Rate = 1e-3
    lowest_rate: Rate = 1e-6
    decay: Share = 1e-6
    width: Count = 64
    layers: Count = 2


class Emulated(Perceptron, frozen=True, kw_only=True):
    batch: Several = 256
    width: Count = 128
    draws: Several = 30_000
    inducing: Count = 128
    emulator_epochs: Count = 300


# The first model of a kind is its default.
MODELS: dict[str, dict[str, type[Settings]]] = {
    "spectra": {"flow": Flow, "mlp": Perceptron, "forest": Forest},
    "maps": {"cnn": Convolutional},
    "graphs": {"gnn": GnnSettings},
    "profiles": {"emulator": Emulated},
}


def resolve_settings(kind: str, model: str | None, given: dict[str, Any]) -> tuple[str, Any]:
    """The model's name and its checked settings, which may be given as text."""
    model = model or next(iter(MODELS[kind]))
    check_choice(f"model for {kind}", model, MODELS[kind])
    form = MODELS[kind][model]
    for name in given:
        check_choice(f"setting of the {model}", name, form.__struct_fields__)
    plain = {
        name: value.item() if hasattr(value, "item") else value for name, value in given.items()
    }
    try:
        return model, msgspec.convert(plain, form, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"A setting of the {model} is wrong: {error}.".replace("$.", "")) from None
