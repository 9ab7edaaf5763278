"""The command `learn`, which trains and tests the inference baselines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.compute_options import (
    box_options,
    execution_options,
    flag_option,
    open_for_sweep,
    overwrite_option,
)
from camels_lake.cli.demo import is_synthetic
from camels_lake.cli.selection_options import choice_option, split_assignments, without_unset
from camels_lake.errors import UsageError, listing

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

_FOLDER = click.Path(file_okay=False, path_type=Path)
# The options that describe each kind of training set.
_SET_OPTIONS = {
    "spectra": "published species k_max bins bins_of",
    "maps": "published fields pixels slabs keep_slabs quadrants monopole",
    "graphs": "linking_length where fields",
    "profiles": "fields bins part min_mass thin_below emissivity",
}
# The keyword that `--fields` stands for, where it is not `fields`.
_FIELDS_KEYWORD = {"graphs": "features", "profiles": "quantities"}
_TRAINING_OPTIONS = "model settings search labels split_seed split_by shuffle_labels"


def _parse_settings(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str] | None:
    """Return the values of repeated NAME=VALUE options by name, or None if there are none."""
    return dict(split_assignments(texts, "NAME=VALUE, such as epochs=50")) or None


@click.command()
@click.argument("kind", type=click.Choice(list(_SET_OPTIONS)))
@click.argument("lake")
@click.option(
    "-o",
    "--output",
    type=_FOLDER,
    help="The folder for the model and its scores. Default: KIND-model, or KIND-test.",
)
@click.option(
    "--trained", type=_FOLDER, help="Test the trained model in this folder on LAKE; train nothing."
)
@click.option("--model", metavar="NAME", help="For spectra: flow (default), mlp or forest.")
@click.option(
    "-s",
    "--setting",
    "settings",
    multiple=True,
    callback=_parse_settings,
    metavar="NAME=VALUE",
    help="A setting of the model, such as epochs=50 or seed=1. May be repeated.",
)
@click.option("--search", type=int, metavar="TRIALS", help="Let Optuna choose the other settings.")
@choice_option(
    "--labels",
    str,
    "NAMES",
    "The parameters to infer. Default: Omega0,sigma8, or all for profiles.",
)
@click.option(
    "--split-seed",
    type=int,
    help="The seed of the split into training, validation and test runs. Default: 0.",
)
@click.option(
    "--split-by",
    type=click.Choice(["seed", "name"]),
    help="Split runs by the seed of their initial conditions (default), or by name.",
)
@flag_option(
    "--shuffle-labels", "Shuffle the labels as a null test, which must score like the prior's mean."
)
@click.option(
    "--published/--no-published", default=None, help="Spectra and maps: use the release's own."
)
@click.option("--species", metavar="NAME", help="Spectra: the species. Default: matter.")
@click.option("--k-max", type=float, help="Spectra: the largest k in h/Mpc. Default: 50.")
@click.option(
    "--bins-of",
    type=float,
    metavar="SIZE",
    help="Spectra: use the bins of a smaller box of this side, in Mpc/h.",
)
@choice_option(
    "--bins", float, "EDGES", "Bin edges: in h/Mpc for spectra, and in R200c for profiles."
)
@choice_option(
    "--fields", str, "NAMES", "The fields of maps, of graphs' nodes, or of profiles (or just Y)."
)
@click.option("--pixels", type=int, help="Maps: the pixels along a side.")
@click.option("--slabs", type=int, help="Maps: the slabs along each axis.")
@choice_option("--keep-slabs", int, "NUMBERS", "Maps: use only these slabs, such as 0,2,4.")
@click.option("--quadrants/--no-quadrants", default=None, help="Maps: cut each map in four.")
@click.option("--monopole/--no-monopole", default=None, help="Maps: keep each map's mean.")
@click.option(
    "--linking-length",
    type=float,
    help="Graphs: the longest edge, in comoving Mpc/h. Default: 1.25.",
)
@click.option("--where", metavar="CONDITION", help="Graphs: which subhalos are galaxies.")
@click.option(
    "--part",
    type=click.Choice(["whole", "inner", "outer"]),
    help="Profiles: which radial bins to use.",
)
@click.option("--emissivity", metavar="FILE", help="Profiles: yt's or pyXSIM's table for X-rays.")
@click.option("--min-mass", type=float, help="Profiles: the lowest M200c in Msun/h. Default: 1e13.")
@click.option(
    "--thin-below",
    type=float,
    help="Profiles: below this mass, keep a sample that is uniform in log M.",
)
@box_options
@execution_options
@overwrite_option
@click.option("-q", "--quiet", is_flag=True, help="Print no losses.")
def learn(
    kind: str,
    lake: str,
    output: Path | None,
    trained: Path | None,
    overwrite: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Train a baseline on spectra, maps, graphs or profiles of LAKE, and score it on the test runs.

    The same command again resumes a training that was stopped.
    """
    from camels_lake.export.files import check_output_path
    from camels_lake.learn.baselines import models
    from camels_lake.learn.scores import REPORT_FILES

    output = output or Path(f"{kind}-{'test' if trained else 'model'}")
    training = without_unset({name: options.pop(name) for name in _TRAINING_OPTIONS.split()})
    if trained:
        if training:
            raise UsageError(f"--trained only tests, so it takes no {_as_flags(training)}.")
        for name in REPORT_FILES:
            check_output_path(output / name, overwrite)
        model = models.open_model(trained)
        if model.data.kind != kind:
            raise UsageError(f"The model in {trained} takes {model.data.kind}, not {kind}.")
        with open_for_sweep(lake, options) as (selected, chosen):
            data = _with_synthetic_flag(
                model.data.for_lake(selected, **_set_options(kind, chosen)), selected
            )
    else:
        with _logging_losses(not quiet):
            model = _train(kind, lake, output, options, training)
        data = model.data
    result = model.test(data)
    click.echo(result)
    result.save(output, overwrite=overwrite or not trained)
    click.echo(f"Saved scores and plots to {output}. The model is in {model.folder}.")


def _train(
    kind: str, lake: str, output: Path, options: dict[str, Any], training: dict[str, Any]
) -> Any:
    """Build a training set from the lake, train a model on it in `output`, and return the model.

    `options` select the boxes and describe the set, and `training` has the model's options. If
    those include "search", Optuna chooses the settings that were not given.
    """
    from camels_lake import learn
    from camels_lake.learn.baselines.models import check_enough_samples
    from camels_lake.learn.baselines.settings import resolve_settings

    settings, name = training.get("settings", {}), training.get("model")
    # refuse a wrong setting before building the set, which may take hours
    resolve_settings(kind, name, settings)
    split = learn.Split(training.get("split_seed", 0), by=training.get("split_by", "seed"))
    labels = training.get("labels", "all" if kind == "profiles" else None)
    with open_for_sweep(lake, options) as (selected, chosen):
        set_options = _set_options(kind, chosen)
        data = getattr(learn, f"{kind}_set")(selected, labels=labels, split=split, **set_options)
    check_enough_samples(data, "train", "validation", "test")
    data = _with_synthetic_flag(
        data.with_shuffled_labels() if "shuffle_labels" in training else data, selected
    )
    if "search" not in training:
        return learn.train(data, output, model=name, **settings)
    settings |= {
        option: value for option, value in set_options.items() if option == "linking_length"
    }
    return learn.search(data, output, training["search"], model=name, **settings)


def _set_options(kind: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the user's options as keywords of the function that builds this `kind` of set.

    `--fields` becomes `features` for graphs and `quantities` for profiles, and `--bins-of` becomes
    `bins`. An option that this kind does not take, or both options for bins, raise a UsageError.
    """
    from camels_lake.learn.sets.spectra import K_MAX, box_bins

    if unsupported := [
        option for option in chosen if option not in [*_SET_OPTIONS[kind].split(), "missing"]
    ]:
        raise UsageError(f"A set of {kind} takes no {_as_flags(unsupported)}.")
    set_options = {
        _FIELDS_KEYWORD.get(kind, w) if w == "fields" else w: value for w, value in chosen.items()
    }
    if set_options.get("features") == "none":
        set_options["features"] = []
    if "bins_of" in set_options:
        if "bins" in set_options:
            raise UsageError("Give --bins or --bins-of, not both.")
        set_options["bins"] = box_bins(set_options.pop("bins_of"), set_options.get("k_max", K_MAX))
    return set_options


def _with_synthetic_flag(data: Any, lake: "Lake") -> Any:
    """Return a copy of the training set whose `source` records whether `lake` is synthetic."""
    return replace(data, source=data.source | {"synthetic": is_synthetic(lake)})


def _as_flags(options: Any) -> str:
    """Return option names as they are typed, such as `--split-seed, --setting`."""
    flags = (f"--{name.replace('_', '-')}" for name in options)
    return listing(flag.replace("settings", "setting") for flag in flags)


@contextmanager
def _logging_losses(enabled: bool) -> Iterator[None]:
    """Print each epoch's losses to standard error while the block runs, if `enabled`."""
    log, handler = logging.getLogger("camels_lake.learn"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if enabled else logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
