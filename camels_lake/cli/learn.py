"""The command that trains and tests the baselines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.demo import is_synthetic
from camels_lake.cli.sweeps import box_options, flag, overwrite_option, place_options, sweeping
from camels_lake.cli.words import choice_option
from camels_lake.errors import UsageError, listing

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

_FOLDER = click.Path(file_okay=False, path_type=Path)
_RECIPES = {
    "spectra": "published species k_max bins bins_of",
    "maps": "published fields pixels slabs keep_slabs quadrants monopole",
    "graphs": "linking_length where fields",
    "profiles": "fields bins part min_mass thin_below",
}
_FIELDS = {"graphs": "features", "profiles": "quantities"}
_TRAINING = "model settings search labels split_seed split_by shuffle_labels"


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    pairs = [text.partition("=") for text in given]
    if bare := [name for name, equals, _ in pairs if not equals]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=VALUE, such as epochs=50.")
    return {name.strip(): value.strip() for name, _, value in pairs} or None


@click.command()
@click.argument("kind", type=click.Choice(list(_RECIPES)))
@click.argument("lake")
@click.option("-o", "--output", type=_FOLDER, help="Default: KIND-model, or KIND-test.")
@click.option("--trained", type=_FOLDER, help="Only test the model in this folder, on LAKE.")
@click.option("--model", metavar="NAME", help="For spectra: flow (default), mlp or forest.")
@click.option(
    "-s",
    "--setting",
    "settings",
    multiple=True,
    callback=_pairs,
    metavar="NAME=VALUE",
    help="Of the model, such as epochs=50 or seed=1. May be repeated.",
)
@click.option("--search", type=int, metavar="TRIALS", help="Let Optuna choose the other settings.")
@choice_option("--labels", str, "NAMES", "Default: Omega0,sigma8, or all for profiles.")
@click.option("--split-seed", type=int, help="Default: 0.")
@click.option("--split-by", type=click.Choice(["seed", "name"]), help="Default: seed.")
@flag("--shuffle-labels", "A null test, which must score like the prior's mean.")
@click.option("--published/--no-published", default=None, help="Spectra, maps: the release's own.")
@click.option("--species", metavar="NAME", help="Spectra. Default: matter.")
@click.option("--k-max", type=float, help="Spectra, in h/Mpc. Default: 50.")
@click.option(
    "--bins-of", type=float, metavar="SIZE", help="Spectra: a smaller box's bins (Mpc/h)."
)
@choice_option("--bins", float, "EDGES", "Spectra, in h/Mpc; profiles, in R200c.")
@choice_option("--fields", str, "NAMES", "Of maps, of graphs' nodes, or of profiles (or just Y).")
@click.option("--pixels", type=int, help="Maps: per side.")
@click.option("--slabs", type=int, help="Maps: per axis.")
@choice_option("--keep-slabs", int, "NUMBERS", "Maps: use only these, such as 0,2,4.")
@click.option("--quadrants/--no-quadrants", default=None, help="Maps: cut each in four.")
@click.option("--monopole/--no-monopole", default=None, help="Maps: keep each one's mean.")
@click.option("--linking-length", type=float, help="Graphs, in comoving Mpc/h. Default: 1.25.")
@click.option("--where", metavar="CONDITION", help="Graphs: which subhalos are galaxies.")
@click.option("--part", type=click.Choice(["whole", "inner", "outer"]), help="Of profiles.")
@click.option("--min-mass", type=float, help="Profiles: least M200c in Msun/h. Default: 1e13.")
@click.option("--thin-below", type=float, help="Profiles: thin lighter halos to uniform in log M.")
@box_options
@place_options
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
    from camels_lake.export.files import check_free
    from camels_lake.learn.baselines import models
    from camels_lake.learn.scores import FILES

    output = output or Path(f"{kind}-{'test' if trained else 'model'}")
    training = {w: v for w in _TRAINING.split() if (v := options.pop(w)) is not None}
    if trained:
        if training:
            raise UsageError(f"--trained only tests, so it takes no {_spelled(training)}.")
        for name in FILES:
            check_free(output / name, overwrite)
        model = models.open_model(trained)
        if model.data.kind != kind:
            raise UsageError(f"The model in {trained} takes {model.data.kind}, not {kind}.")
        with sweeping(lake, options) as (selected, given):
            data = _marked(model.data.for_lake(selected, **_recipe(kind, given)), selected)
    else:
        with _losses_shown(not quiet):
            model = _train(kind, lake, output, options, training)
        data = model.data
    result = model.test(data)
    click.echo(result)
    result.save(output, overwrite=overwrite or not trained)
    click.echo(f"Saved scores and plots to {output}. The model is in {model.folder}.")


def _train(
    kind: str, lake: str, output: Path, options: dict[str, Any], training: dict[str, Any]
) -> Any:
    from camels_lake import learn
    from camels_lake.learn.baselines.models import check_sides
    from camels_lake.learn.baselines.settings import settings_of

    settings, name = training.get("settings", {}), training.get("model")
    settings_of(kind, name, settings)  # before the set, which may take hours
    split = learn.Split(training.get("split_seed", 0), by=training.get("split_by", "seed"))
    labels = training.get("labels", "all" if kind == "profiles" else None)
    with sweeping(lake, options) as (selected, given):
        recipe = _recipe(kind, given)
        data = getattr(learn, f"{kind}_set")(selected, labels=labels, split=split, **recipe)
    check_sides(data, "train", "validation", "test")
    data = _marked(data.with_shuffled_labels() if "shuffle_labels" in training else data, selected)
    if "search" not in training:
        return learn.train(data, output, model=name, **settings)
    settings |= {word: value for word, value in recipe.items() if word == "linking_length"}
    return learn.search(data, output, training["search"], model=name, **settings)


def _recipe(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options of the function that makes this kind of set."""
    from camels_lake.learn.spectra import K_MAX, box_bins

    if foreign := [word for word in given if word not in [*_RECIPES[kind].split(), "missing"]]:
        raise UsageError(f"A set of {kind} takes no {_spelled(foreign)}.")
    recipe = {_FIELDS.get(kind, w) if w == "fields" else w: value for w, value in given.items()}
    if recipe.get("features") == "none":
        recipe["features"] = []
    if "bins_of" in recipe:
        if "bins" in recipe:
            raise UsageError("Give --bins or --bins-of, not both.")
        recipe["bins"] = box_bins(recipe.pop("bins_of"), recipe.get("k_max", K_MAX))
    return recipe


def _marked(data: Any, lake: "Lake") -> Any:
    return replace(data, source=data.source | {"synthetic": is_synthetic(lake)})


def _spelled(words: Any) -> str:
    return listing(f"--{w.replace('_', '-')}".replace("settings", "setting") for w in words)


@contextmanager
def _losses_shown(wanted: bool) -> Iterator[None]:
    log, handler = logging.getLogger("camels_lake.learn"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if wanted else logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
