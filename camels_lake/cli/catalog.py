"""The command `catalog`, which prints or saves the halo catalogs of a selection."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.compute_options import box_options, overwrite_option, units_option
from camels_lake.cli.selection_options import select
from camels_lake.errors import UsageError

if TYPE_CHECKING:
    import xarray as xr

TABLE_SUFFIXES = (".parquet", ".csv", ".nc", ".zarr")
_FIELD_NAME = re.compile(r"(?:`[^`]*`|\[[^\]]*\]|\([^)]*\)|[^,])+")
_SHOWN_ROWS, _SHOWN_FIELDS = 20, 6


def split_fields(text: str) -> list[str]:
    """Return the field names in a comma-separated list, without their backticks.

    A comma inside brackets or backticks is part of a name.
    """
    names = (name.strip().replace("`", "") for name in _FIELD_NAME.findall(text))
    return [name for name in names if name]


@click.command()
@click.argument("lake")
@click.argument("kind", default="halos")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Save to NAME.parquet, NAME.csv, NAME.nc or NAME.zarr. Default: print the first rows.",
)
@click.option(
    "--fields",
    multiple=True,
    metavar="NAMES",
    help="The columns, such as 'GroupMass,GroupPos[x]'. Default: all.",
)
@click.option(
    "--where",
    metavar="CONDITION",
    help="Keep the rows that meet this, such as 'Group_M_Crit200 > 1e13'.",
)
@click.option(
    "--top", type=int, help="Keep this many rows of each box: those with the largest --by."
)
@click.option("--by", metavar="FIELD", help="The field by which --top ranks the rows.")
@units_option("The unit system of the columns, and of --where and --by.")
@box_options
@overwrite_option
def catalog(
    lake: str, output: Path | None, overwrite: bool, fields: tuple[str, ...], **options: Any
) -> None:
    """Print or save one table of all selected boxes in LAKE.

    KIND is halos (default), subhalos or rockstar.
    """
    from camels_lake.export.files import check_output_path

    if output:
        if output.suffix not in TABLE_SUFFIXES:
            raise UsageError(f"A table is saved as .parquet, .csv, .nc or .zarr, not as {output}.")
        check_output_path(output, overwrite)
    selected = select(lake, options, cache=False)
    selected = selected.nbody if options.pop("nbody") else selected
    names = [name for text in fields for name in split_fields(text)]
    table = selected.catalog(fields=names if fields else None, **options)
    summary = f"{table.sizes['row']:,} rows of {options['kind']} ({table.attrs['runs']})"
    if output:
        save_table(table, output, overwrite)
        click.echo(f"Saved {summary} to {output}.")
    else:
        shown = list(table.data_vars)[: None if fields else _SHOWN_FIELDS]
        _print_table(table[shown] if shown else table, summary, len(table.data_vars) - len(shown))


def save_table(table: "xr.Dataset", output: Path, overwrite: bool) -> None:
    """Save a table in the format that the suffix of `output` names."""
    from camels_lake.export.files import save_xarray
    from camels_lake.export.tables import to_csv, to_parquet

    save: Any = {".parquet": to_parquet, ".csv": to_csv}.get(output.suffix, save_xarray)
    save(table, output, overwrite=overwrite)


def _print_table(table: "xr.Dataset", summary: str, hidden: int) -> None:
    """Print a table's first 20 rows under their names and units, and then the `summary`.

    The coordinate `set` is not shown, nor a single suite or volume. Hints follow if there are more
    rows, or if `hidden`, the number of fields that were left out of `table`, is not 0.
    """
    from camels_lake.export.tables import to_pandas
    from camels_lake.export.text_tables import aligned_table

    scalars = [name for name in ("suite", "volume") if not table[name].ndim]
    frame = to_pandas(table.head(row=_SHOWN_ROWS).drop_vars(["set", *scalars]))
    units = {name: unit for name, unit in frame.attrs["units"].items() if unit != "1"}
    rows = zip(*frame.to_dict("list").values(), strict=True)
    click.echo(aligned_table([frame.columns, [units.get(name, "") for name in frame], *rows]))
    sentences = [f"{summary}."]
    if table.sizes["row"] > len(frame):
        sentences.append(f"These are the first {len(frame)}; -o saves them all.")
    if hidden:
        sentences.append(f"There are {hidden} more fields; choose with --fields.")
    click.echo(" ".join(sentences))
