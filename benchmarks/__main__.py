"""Time features beside their peers, and print one Markdown table."""

from contextlib import nullcontext
from pathlib import Path

import click

from benchmarks import (
    bispectra,
    branches,
    catalogs,
    clusters,
    cutouts,
    forest_spectra,
    gas,
    gil,
    ingestion,
    maps,
    memory,
    meshes,
    neighbours,
    pairs,
    rockstar,
    sightlines,
    spectra,
    swift,
    text,
    trees,
    zooms,
)
from benchmarks.arena import WAYS, Arena
from benchmarks.report import HEADING, exit_if_answers_differed
from benchmarks.s3_server import serving
from benchmarks.shapes import SHAPES

SUITES = {
    "ingestion": ingestion.conversion,
    "verify": ingestion.verification,
    "catalog_ingestion": ingestion.of_catalogs,
    "rockstar": rockstar.text_ingestion,
    "spectrum": spectra.default_estimator,
    "first_spectrum": spectra.with_ingestion,
    "swift": swift.with_ingestion,
    "odd_meshes": spectra.odd_meshes,
    "estimators": spectra.other_estimators,
    "precision": spectra.against_float64,
    "bispectrum": bispectra.camels_form,
    "triangles": bispectra.all_triangles,
    "radii": maps.radii,
    "maps": maps.projections,
    "own_maps": maps.without_a_peer,
    "map_options": maps.other_projections,
    "fine_maps": maps.against_sphviewer,
    "grids": maps.grids,
    "mesh_spectra": meshes.spectra,
    "mesh_comparisons": meshes.comparisons,
    "cut": catalogs.cut,
    "other_cuts": catalogs.other_cuts,
    "parquet_cuts": catalogs.against_parquet,
    "sql": catalogs.sql,
    "mass_functions": catalogs.mass_functions,
    "relations": catalogs.relations,
    "pairs": pairs.of_many_runs,
    "large_pairs": pairs.of_one_catalog,
    "neighbours": neighbours.cdfs,
    "mesh_correlation": spectra.correlation_function,
    "trees": trees.main_branches,
    "branches": branches.one_galaxy,
    "cutouts": cutouts.halos_and_spheres,
    "profiles": clusters.profiles,
    "projections": clusters.projections,
    "stamps": clusters.stamps,
    "halo_tables": clusters.tables,
    "sz_stacks": clusters.sz_stacks,
    "matching": clusters.matching,
    "zooms": zooms.target_and_small_halos,
    "phases": gas.diagram,
    "gas": gas.sums,
    "scida": gas.against_scida,
    "lyman_alpha": forest_spectra.optical_depths,
    "sightlines": sightlines.against_vortrace,
    "large_sightlines": sightlines.within_4_gb,
    "text": text.published,
    "gil": gil.shares,
    "memory": memory.under_limits,
}

_ANY_BOX = "ingestion spectrum maps phases"
PLAN = [
    ("256", "threads", "ingestion catalog_ingestion rockstar spectrum first_spectrum estimators"),
    ("256", "threads", "radii maps grids phases gas cut other_cuts mass_functions relations"),
    ("256", "threads", "parquet_cuts sql trees text verify scida gil"),
    *((shape, "threads", "bispectrum triangles") for shape in ("256", "32")),
    ("256", "threads", "fine_maps swift zooms mesh_spectra mesh_comparisons"),
    ("256", "threads", "lyman_alpha"),
    ("256", "threads", "pairs large_pairs"),
    ("32", "threads", "pairs large_pairs"),
    ("256", "threads", "neighbours mesh_correlation"),
    ("32", "threads", "neighbours mesh_correlation"),
    ("float32", "threads", "ingestion spectrum own_maps"),
    ("512", "threads", "spectrum cutouts profiles stamps halo_tables sz_stacks phases"),
    ("512", "threads", "projections"),
    ("branches", "threads", "branches"),
    ("pair", "threads", "matching"),
    ("odd", "threads", f"{_ANY_BOX} odd_meshes map_options"),
    *((shape, "threads", _ANY_BOX) for shape in ("32", "early", "cluster", "series")),
    ("256", "threads", "sightlines"),
    ("512", "threads", "large_sightlines"),
    ("nbody", "threads", "ingestion spectrum maps"),
    ("256", "cold", "ingestion spectrum phases cutouts cut"),
    ("256", "cli", "ingestion spectrum cut"),
    ("32", "cli", "spectrum maps"),
    ("runs", "cluster", "ingestion spectrum phases cut mass_functions"),
    ("256", "s3", "spectrum phases cutouts cut"),
]


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Of the boxes. Default: 256.")
@click.option("--way", type=click.Choice(list(WAYS)), help="Default: threads.")
@click.option("--repeats", default=3, help="The best of this many runs counts.")
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(suites: tuple[str, ...], shape: str, way: str, repeats: int, work: Path) -> None:
    """Without SUITES, all rows of the manual's table, or those of one shape or way."""
    plan = [step for step in PLAN if shape in (None, step[0]) and way in (None, step[1])]
    plan = [(shape or "256", way or "threads", " ".join(suites))] if suites else plan
    click.echo(f"| {' | '.join(HEADING)} |\n{'|---' * len(HEADING)}|")
    for shape, way, names in plan:
        arena = Arena(work.absolute(), SHAPES[shape], repeats, way)
        with serving(arena.work) if way == "s3" else nullcontext():
            for row in (row for name in names.split() for row in SUITES[name](arena)):
                case = ", ".join(filter(None, [row.data or arena.shape.label, WAYS[way]]))
                click.echo(f"| {' | '.join(row.cells(case))} |")
    exit_if_answers_differed()


main()
