"""The command `sql`, which prints or saves the result of a query in SQL."""

from pathlib import Path
from typing import Any

import click

from camels_lake.cli.compute_options import box_options, overwrite_option, units_option
from camels_lake.cli.selection_options import select
from camels_lake.errors import UsageError

_SHOWN_ROWS = 40


@click.command()
@click.argument("lake")
@click.argument("query")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Save to NAME.parquet or NAME.csv. Default: print the first rows.",
)
@units_option("The unit system of the catalogs' columns.")
@box_options
@overwrite_option
def sql(lake: str, query: str, output: Path | None, overwrite: bool, **options: Any) -> None:
    """Print or save the result of QUERY, a SELECT statement over the selected boxes in LAKE.

    The tables are runs, halos, subhalos and rockstar. The query 'describe halos' lists a table's
    columns. This needs the extra `sql`.
    """
    from camels_lake.export.files import check_output_path
    from camels_lake.query.sql import require_sql

    require_sql()
    from camels_lake.export.sql_results import as_text, save_result
    from camels_lake.query.sql.duckdb_query import SqlQuery

    if output:
        if output.suffix not in (".parquet", ".csv"):
            raise UsageError(
                f"The result of a query is saved as .parquet or .csv, not as {output}."
            )
        check_output_path(output, overwrite)
    selected = select(lake, options, cache=False)
    selected = selected.nbody if options.pop("nbody") else selected
    planned = SqlQuery(selected._listed, query, None, **options)
    if output:
        click.echo(f"Saved {save_result(planned, output, overwrite):,} rows to {output}.")
    else:
        click.echo(as_text(planned, _SHOWN_ROWS))
