"""The settings of each baseline, with their defaults and allowed ranges.

The field names are the keywords of `cl.learn.train`, and are saved in a model's folder.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from camels_lake import limits
from camels_lake.errors import UsageError, check_choice

Count = Annotated[int, Meta(ge=1)]
AtLeastTwo = Annotated[int, Meta(ge=2)]
LearningRate = Annotated[float, Meta(gt=0, le=1)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The one setting that every baseline has: the seed of all its random numbers."""

    seed: Annotated[int, Meta(ge=0, le=limits.MODEL_SEED.most)] = 0


class OptimiserSettings(ModelSettings, frozen=True, kw_only=True):
    """The settings of any model that is trained by gradient descent."""

    epochs: Count = 300  # at most
    patience: Count = 20  # epochs without a better validation loss before training stops
    batch: AtLeastTwo = 64
    rate: LearningRate = 2e-3
    decay: Fraction = 1e-2  # weight decay


class CyclicRateSettings(OptimiserSettings, frozen=True, kw_only=True):
    """The settings of a model whose learning rate cycles between `lowest_rate` and `rate`."""

    lowest_rate: LearningRate = 1e-9
    cycle: Count = 500  # steps from the lowest rate to the highest


class FlowSettings(OptimiserSettings, frozen=True, kw_only=True):
    """The settings of "flow", an ensemble of normalising flows on spectra."""

    components: Count | None = None  # principal components of the inputs; None chooses them
    width: Count = 32
    layers: Count = 1  # transforms in each flow
    members: Count = 5


class MlpSettings(OptimiserSettings, frozen=True, kw_only=True):
    """The settings of "mlp", a multilayer perceptron on spectra."""

    components: Count | None = None
    width: Count = 64
    layers: Count = 2
    dropout: Fraction = 0.1


class ForestSettings(ModelSettings, frozen=True, kw_only=True):
    """The settings of "forest", random forests on spectra."""

    components: Count | None = None
    trees: Annotated[int, Meta(ge=50)] = 200  # with fewer, a sample may never be out of bag
    leaf: Count = 5  # the fewest samples in a leaf


class CnnSettings(CyclicRateSettings, frozen=True, kw_only=True):
    """The settings of "cnn", a convolutional network on maps."""

    epochs: Count = 200
    patience: Count = 200
    batch: AtLeastTwo = 128
    rate: LearningRate = 1e-3
    decay: Fraction = 1e-4
    width: Count = 8
    dropout: Fraction = 0.2
    padding: Literal["zeros", "circular"] = "zeros"


class GnnSettings(CyclicRateSettings, frozen=True, kw_only=True):
    """The settings of "gnn", a message-passing network on galaxy graphs."""

    patience: Count = 300
    batch: AtLeastTwo = 16
    rate: LearningRate = 1e-3
    lowest_rate: LearningRate = 1e-6
    decay: Fraction = 1e-6
    width: Count = 64
    layers: Count = 2


class EmulatorSettings(MlpSettings, frozen=True, kw_only=True):
    """The settings of "emulator": Gaussian processes, and a perceptron trained on their output."""

    batch: AtLeastTwo = 256
    width: Count = 128
    draws: AtLeastTwo = 30_000  # synthetic halos that the perceptron trains on
    inducing: Count = 128  # inducing points of each Gaussian process
    emulator_epochs: Count = 300  # of the Gaussian processes


# The models of each kind of training set. The first is the default.
MODELS: dict[str, dict[str, type[ModelSettings]]] = {
    "spectra": {"flow": FlowSettings, "mlp": MlpSettings, "forest": ForestSettings},
    "maps": {"cnn": CnnSettings},
    "graphs": {"gnn": GnnSettings},
    "profiles": {"emulator": EmulatorSettings},
}


def resolve_settings(kind: str, model: str | None, overrides: dict[str, Any]) -> tuple[str, Any]:
    """Return the name of the model for a `kind` of set, and its checked `ModelSettings`.

    `model` may be None for the default. `overrides` replace the default settings, and their values
    may be text, as from the command line.
    """
    model = model or next(iter(MODELS[kind]))
    check_choice(f"model for {kind}", model, MODELS[kind])
    settings_class = MODELS[kind][model]
    for name in overrides:
        check_choice(f"setting of the {model}", name, settings_class.__struct_fields__)
    builtin_values = {
        name: value.item() if hasattr(value, "item") else value for name, value in overrides.items()
    }
    try:
        return model, msgspec.convert(builtin_values, settings_class, strict=False)
    except msgspec.ValidationError as error:
        reason = str(error).replace("$.", "")  # msgspec names a field as `$.epochs`
        raise UsageError(f"A setting of the {model} is wrong: {reason}.") from None
