"""The `camels-lake` command.

Each subcommand imports what it needs only when it runs, so that `--help` is instant.
"""

import logging
from typing import Any

import click

from camels_lake.cli import (
    catalog,
    compute,
    demo,
    ingestion,
    learn,
    maps,
    spectra,
    sql,
    tags,
    upkeep,
)
from camels_lake.errors import LakeError


class _CommandGroup(click.Group):
    """Commands that print a LakeError or MemoryError as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the chosen command, and turn a `LakeError` or `MemoryError` into Click's error."""
        try:
            return super().invoke(ctx)
        except LakeError as error:
            raise click.ClickException(str(error)) from error
        # the budget cannot see other programs, nor every limit
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}".strip()) from error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Return False for Matplotlib's notice about its font cache, and True for other records."""
    return "building the font cache" not in record.getMessage()


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="camels-lake")
def main() -> None:
    """The CAMELS simulations as a Zarr lake, with lazy statistics across runs."""
    logging.getLogger("matplotlib.font_manager").addFilter(_is_worth_logging)


_COMMANDS = (
    demo.demo,
    ingestion.ingest,
    ingestion.status,
    ingestion.verify,
    tags.tag,
    tags.log,
    upkeep.gc,
    upkeep.drop,
    upkeep.migrate,
    catalog.catalog,
    sql.sql,
    spectra.spectra,
    compute.compute,
    maps.maps,
    maps.export,
    learn.learn,
)
for _command in _COMMANDS:
    main.add_command(_command)
