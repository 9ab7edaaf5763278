"""The `camels-lake` command. Commands import what they need when they run, so --help is instant."""

import logging
from typing import Any

import click

from camels_lake.cli import catalog, demo, host, learn, maps, spectra, upkeep
from camels_lake.errors import LakeError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LakeError as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:  # under a limit that other programs share, or that is unseen
            raise click.ClickException(f"Out of memory. {error}".strip()) from error


def _is_news(record: logging.LogRecord) -> bool:
    return "building the font cache" not in record.getMessage()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="camels-lake")
def main() -> None:
    """The CAMELS simulations as a Zarr lake, with lazy statistics across runs."""
    logging.getLogger("matplotlib.font_manager").addFilter(_is_news)


_COMMANDS = (
    demo.demo,
    host.ingest,
    host.status,
    host.verify,
    upkeep.gc,
    upkeep.drop,
    upkeep.migrate,
    catalog.catalog,
    spectra.spectra,
    maps.maps,
    maps.export,
    learn.learn,
)
for _command in _COMMANDS:
    main.add_command(_command)
