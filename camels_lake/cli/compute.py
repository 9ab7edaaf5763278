"""The command `compute`, which runs any built-in statistic by name."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from camels_lake.cli.catalog import TABLE_SUFFIXES, save_table
from camels_lake.cli.compute_options import (
    abundances_option,
    box_options,
    errors_option,
    estimate_option,
    execution_options,
    open_for_sweep,
    output_option,
    overwrite_option,
)
from camels_lake.cli.statistic_options import OWN_PREFIX, options_of
from camels_lake.errors import UsageError

if TYPE_CHECKING:
    from camels_lake.results import Statistic


class _StatisticGroup(click.Group):
    """A command for each built-in statistic, which is made only when it is named."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        """Return the command of a statistic, or raise a UsageError with the nearest names."""
        from camels_lake.stats.by_name import built_in_statistic

        return _command_of(built_in_statistic(cmd_name.replace("-", "_")))


def _list_statistics(ctx: click.Context, _: click.Parameter, is_typed: bool) -> None:
    """Print each statistic with the first line of its docstring, and exit, if `--list` is typed."""
    if is_typed:
        from camels_lake.stats.by_name import built_in_statistics

        formatter = ctx.make_formatter()
        formatter.write_dl([(name, _summary(each)) for name, each in built_in_statistics().items()])
        click.echo(formatter.getvalue(), nl=False)
        ctx.exit()


@click.group(cls=_StatisticGroup, options_metavar="", subcommand_metavar="STATISTIC LAKE [OPTIONS]")
@click.option(
    "--list",
    is_flag=True,
    expose_value=False,
    callback=_list_statistics,
    help="List the statistics.",
)
def compute() -> None:
    """Compute a built-in STATISTIC for each selected box in LAKE.

    STATISTIC is a name in `cl.stats`, such as suppression. Its options have the same names as in
    Python, and `camels-lake compute STATISTIC --help` lists them. The boxes are selected as for
    `camels-lake spectra`. The result is saved to the file that -o names.
    """


def _summary(statistic: "Statistic") -> str:
    """Return the first line of a statistic's docstring."""
    return (inspect.getdoc(statistic) or "").partition("\n")[0].replace("`", "")


def _command_of(statistic: "Statistic") -> click.Command:
    """Return the command that computes a statistic: its own options, and then those of a sweep."""

    @click.command(statistic.id, help=_summary(statistic))
    @click.argument("lake")
    @output_option(
        f"{statistic.id}.nc",
        "Save to NAME.nc or NAME.zarr, or a table to NAME.parquet or NAME.csv.",
    )
    @box_options
    @abundances_option
    @errors_option
    @execution_options
    @overwrite_option
    @estimate_option
    def command(**options: Any) -> None:
        """Separate the statistic's options from the command's, and compute it."""
        source_of = click.get_current_context().get_parameter_source
        values = {str(option.name): options.pop(str(option.name)) for option in own}
        typed = [name for name in values if source_of(name) is ParameterSource.COMMANDLINE]
        chosen = {name.removeprefix(OWN_PREFIX): values[name] for name in typed}
        _compute_and_save(statistic, chosen, **options)

    own = options_of(statistic, taken=[str(parameter.name) for parameter in command.params])
    command.params[1:1] = own
    return command


def _compute_and_save(
    statistic: "Statistic",
    own_options: dict[str, Any],
    *,
    lake: str,
    output: Path,
    overwrite: bool,
    estimate: bool,
    **options: Any,
) -> None:
    """Sweep a statistic over the boxes that `options` select, and save it or print its cost."""
    from camels_lake.export.files import XARRAY_SUFFIXES, check_output_path
    from camels_lake.export.tables import require_parquet
    from camels_lake.schema.products import ROW

    if output.suffix not in TABLE_SUFFIXES:
        raise UsageError(
            f"A result is saved as .nc or .zarr, or a table as .parquet or .csv, not as {output}."
        )
    if output.suffix == ".parquet":
        require_parquet()
    check_output_path(output, overwrite or estimate)
    with open_for_sweep(lake, options) as (selected, sweep_options):
        if estimate:
            click.echo(selected.estimate(statistic, **own_options, **sweep_options))
            return
        result = selected.apply(statistic, **own_options, **sweep_options)
        if ROW not in result.dims and output.suffix not in XARRAY_SUFFIXES:
            raise UsageError(f"{statistic.id} does not give a table. Save it as .nc or .zarr.")
        save_table(result, output, overwrite)
    click.echo(f"Saved {statistic.id} ({result.attrs['runs']}) to {output}.")
