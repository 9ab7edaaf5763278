"""The command that queries halo catalogs."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.sweeps import box_options, overwrite_option
from camels_lake.cli.words import select
from camels_lake.errors import UsageError

if TYPE_CHECKING:
    import xarray as xr

_SUFFIXES = (".parquet", ".csv", ".nc", ".zarr")
_NAME = re.compile(r"(?:`[^`]*`|\[[^\]]*\]|\([^)]*\)|[^,])+")
_SHOWN_ROWS, _SHOWN_FIELDS = 20, 6


def split_fields(text: str) -> list[str]:
    """Split at the commas outside brackets and backticks, and take the backticks off."""
    names = (name.strip().replace("`", "") for name in _NAME.findall(text))
    return [name for name in names if name]


@click.command()
@click.argument("lake")
@click.argument("kind", default="halos")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="NAME.parquet, NAME.csv, NAME.nc or NAME.zarr. Default: print the first rows.",
)
@click.option(
    "--fields",
    multiple=True,
    metavar="NAMES",
    help="Such as 'GroupMass,GroupPos[x]'. Default: all.",
)
@click.option("--where", metavar="CONDITION", help="Such as 'Group_M_Crit200 > 1e13'.")
@click.option("--top", type=int, help="Keep this many of each box: the largest --by.")
@click.option("--by", metavar="FIELD", help="What --top ranks by.")
@click.option(
    "--units",
    type=click.Choice(["comoving", "physical", "code"]),
    default="comoving",
    show_default=True,
    help="Of the columns, --where and --by.",
)
@box_options
@overwrite_option
def catalog(
    lake: str, output: Path | None, overwrite: bool, fields: tuple[str, ...], **options: Any
) -> None:
    """Print or save one table of all selected boxes in LAKE.

    KIND is halos (default), subhalos or rockstar.
    """
    from camels_lake.export.files import check_free

    if output:
        if output.suffix not in _SUFFIXES:
            raise UsageError(f"A table is saved as .parquet, .csv, .nc or .zarr, not as {output}.")
        check_free(output, overwrite)
    selected = select(lake, options, cache=False)
    selected = selected.nbody if options.pop("nbody") else selected
    names = [name for text in fields for name in split_fields(text)]
    table = selected.catalog(fields=names if fields else None, **options)
    summary = f"{table.sizes['row']:,} rows of {options['kind']} ({table.attrs['runs']})"
    if output:
        _save(table, output, overwrite)
        click.echo(f"Saved {summary} to {output}.")
    else:
        shown = list(table.data_vars)[: None if fields else _SHOWN_FIELDS]
        _print(table[shown] if shown else table, summary, len(table.data_vars) - len(shown))


def _save(table: "xr.Dataset", output: Path, overwrite: bool) -> None:
    from camels_lake.export.files import save_xarray
    from camels_lake.export.tables import to_csv, to_parquet

    save: Any = {".parquet": to_parquet, ".csv": to_csv}.get(output.suffix, save_xarray)
    save(table, output, overwrite=overwrite)


def _print(table: "xr.Dataset", summary: str, hidden: int) -> None:
    from camels_lake.export.tables import to_pandas

    frame = to_pandas(table.head(row=_SHOWN_ROWS).drop_vars("set"))
    units = {name: unit for name, unit in frame.attrs["units"].items() if unit != "1"}
    columns = [
        [
            name,
            units.get(name, ""),
            *(f"{v:.6g}" if isinstance(v, float) else str(v) for v in cells),
        ]
        for name, cells in frame.to_dict("list").items()
    ]
    widths = [max(map(len, column)) for column in columns]
    for line in zip(*columns, strict=True):
        if any(line):
            click.echo("  ".join(map(str.rjust, line, widths)))
    cut = table.sizes["row"] > len(frame)
    click.echo(
        f"{summary}."
        + f" These are the first {len(frame)}; -o saves them all." * cut
        + f" There are {hidden} more fields; choose with --fields." * bool(hidden)
    )
