"""Zooms: how they are recognised, their target and contamination, and what is refused for them."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

import camels_lake as cl
from camels_lake.box.particles import aperture_scan, crowded_layers, cutouts
from camels_lake.kernels.spatial import radii as radii_kernels
from camels_lake.stats.halos import stamp_views
from tests.helpers import reference_statistics as plain
from tests.helpers.built_in_statistics import OF_MESHES
from tests.helpers.handmade_halos import write_catalog
from tests.helpers.handmade_snapshots import DM_MASS, A, H, random_particles
from tests.helpers.handmade_zooms import MIDDLE, SIZE, TARGET, Zoom
from tests.helpers.small_lakes import in_source_order, particle_reads, single_box_lake

ZOOMS = {"GZ28_0": Zoom(halos=40), "GZ28_1": Zoom(4000, 5, MIDDLE, seed=5)}
ZOOM = ZOOMS["GZ28_0"]
GROUPS = ZOOM.catalog["Group"]
R200 = GROUPS["Group_R_Crit200"].astype(float)
OWN_NAMES = {"suite": "Mine", "set": "clusters", "progress": False}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("zooms")
    for run, zoom in ZOOMS.items():
        zoom.write(root / "release", run)
    cl.ingest(root / "release", root / "lake", progress=False)
    return cl.open_lake(root / "lake", cache=False).sel(snapshot=61)


@pytest.fixture(scope="module")
def one(lake):
    """The zoom whose region straddles three faces of the box."""
    return lake.sel(run="GZ28_0")


def distances(kind, halo, zoom=ZOOM):
    return np.linalg.norm(zoom.offsets(kind, halo), axis=1)


# Recognising a zoom


@pytest.mark.parametrize(("suite", "volume"), [("Mine", "L200"), ("IllustrisTNG", "zoom")])
def test_zooms_outside_the_layout_share_one_volume_whatever_their_counts(tmp_path, suite, volume):
    for run, zoom in ZOOMS.items():
        zoom.write_snapshot(tmp_path / run)
        zoom.write_catalog(tmp_path / f"{run}-halos")
        for folder in (run, f"{run}-halos"):
            cl.ingest(tmp_path / folder, tmp_path / "lake", run=run, **OWN_NAMES | {"suite": suite})
    lake = cl.open_lake(tmp_path / "lake")
    assert {lake.sel(run=run).box().volume for run in ZOOMS} == {volume}
    assert lake.catalog("halos", [], "is_target").id.values.tolist() == [TARGET, TARGET]


def test_a_zoom_stays_in_the_volume_that_a_lake_has_it_in(tmp_path):
    ZOOM.write_snapshot(tmp_path / "output")
    volume = f"L200n{round(len(ZOOM.masses(1)) ** (1 / 3))}"
    for named in ({"volume": volume}, {}):
        cl.ingest(tmp_path / "output", tmp_path / "lake", run="a", **OWN_NAMES, **named)
    assert cl.open_lake(tmp_path / "lake").box().volume == volume


@pytest.mark.parametrize(
    ("product", "fields"), [("snapshot", None), ("snapshot", "Density"), ("catalog", None)]
)
def test_a_zoom_is_known_by_its_files_in_any_volume(tmp_path, product, fields):
    getattr(ZOOM, f"write_{product}")(tmp_path / "output")
    names = {"run": "a", "volume": "L200"} | OWN_NAMES
    cl.ingest(tmp_path / "output", tmp_path / "lake", fields=fields, **names)
    lake = cl.open_lake(tmp_path / "lake")
    assert lake.box().is_zoom
    with pytest.raises(cl.UsageError, match="is a zoom"):
        lake.power_spectrum("matter" if product == "snapshot" else "halos", 4)


@pytest.mark.parametrize("in_table", [True, False])
def test_light_particles_of_type_2_make_no_zoom(tmp_path, in_table):
    data, light = random_particles(dm=200), DM_MASS / 50
    data["PartType2"] = {"Coordinates": data["PartType1"]["Coordinates"][::-1]}
    if not in_table:
        data["PartType2"]["Masses"] = np.full(200, light)
    table = np.array([0, DM_MASS, light * in_table, 0, 0, 0])
    lake = single_box_lake(tmp_path, data, header={"MassTable": table})
    assert not lake.box().is_zoom
    assert lake.power_spectrum(mesh=4).notnull().all()


# The target and the contamination


def test_each_run_has_its_target_and_each_halo_its_contamination(lake):
    with particle_reads() as reads:
        halos = lake.catalog("halos", ["is_target", "contamination"]).compute()
        targets = lake.catalog("halos", "Group_M_Crit200", where="is_target").compute()
        galaxies = lake.catalog("subhalos", "contamination", where="is_target").compute()
    masses = np.concatenate([zoom.catalog["Group"]["GroupMassType"] for zoom in ZOOMS.values()])
    assert_allclose(halos.contamination, masses[:, 2] / masses[:, 1], rtol=1e-6)
    assert halos.contamination[0] > 0.05 > halos.contamination[TARGET] > 0
    assert_array_equal(halos.is_target, halos.id == TARGET)
    assert targets.run.values.tolist() == galaxies.run.values.tolist() == list(ZOOMS)
    assert targets.id.values.tolist() == galaxies.id.values.tolist() == [TARGET, TARGET]
    bound = ZOOM.catalog["Subhalo"]["SubhaloMassType"][TARGET]
    assert float(galaxies.contamination[0]) == pytest.approx(bound[2] / bound[1])
    assert not reads


def test_a_zoom_without_a_clean_halo_has_no_target(tmp_path):
    ZOOM.write_snapshot(folder := tmp_path / "output")
    masses = np.array([[0, 1, 0.06, 0, 0, 0], [0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]], "f4")
    groups = {"GroupMassType": masses, "GroupPos": np.ones((3, 3), "f4")}
    write_catalog(folder, {"Group": groups}, header={"BoxSize": SIZE})
    cl.ingest(folder, tmp_path / "lake", run="a", **OWN_NAMES)
    lake = cl.open_lake(tmp_path / "lake").sel(run="a", snapshot=61)
    halos = lake.catalog("halos", ["is_target", "contamination"])
    assert not halos.is_target.any()
    assert_allclose(halos.contamination, [0.06, np.inf, 0], rtol=1e-6)
    with pytest.raises(cl.MissingDataError, match="no target"):
        lake.particles("dm", halo="target", radius=1)


def test_a_whole_box_has_no_target(tmp_path):
    groups = {"GroupMassType": np.array([[1, 5, 0, 0, 0, 0]], "f4")}
    write_catalog(tmp_path / "output", {"Group": groups})
    cl.ingest(tmp_path / "output", tmp_path / "lake", run="a", **OWN_NAMES)
    box = cl.open_lake(tmp_path / "lake").box()
    assert box.catalog("halos", "contamination").contamination.values.tolist() == [0]
    with pytest.raises(cl.UsageError, match="no target halo"):
        box.catalog("halos", [], "is_target")


def test_coarse_matter_around_halos(one):
    table = one.apply(cl.stats.contamination, radius="2 * Group_R_Crit200", units="physical")
    ids = range(ZOOM.halos)
    inside = np.array(
        [[ZOOM.masses(k)[distances(k, n) <= 2 * R200[n]].sum() for k in range(3)] for n in ids]
    )
    nearest = np.array([distances(2, n).min() for n in ids])
    assert_allclose(table.coarse_fraction, inside[:, 2] / inside.sum(axis=1), rtol=1e-6)
    assert_allclose(table.clean_radius, nearest * A / H / 1000, rtol=1e-9)
    assert nearest.min() < SIZE / 128 < nearest.max()  # so that the search had to widen


# Around the target


@pytest.mark.parametrize(("species", "kind"), [("gas", 0), ("dm", 1), ("PartType2", 2)])
def test_cutouts_of_the_target(one, species, kind):
    first, count = GROUPS["GroupLenType"][: TARGET + 1, kind]
    members = one.particles(species, [], halo="target").source_row
    assert sorted(members.values) == list(range(first, first + count))
    central = one.particles(species, [], subhalo="target").source_row
    assert sorted(central.values) == list(range(first, first + count * 3 // 4))
    flags = one.particles(species, "is_target").compute()
    assert_array_equal(flags.source_row[flags.is_target], members)
    sphere = one.particles(species, "Coordinates", halo="target", radius=9, recenter=True)
    expected = ZOOM.offsets(kind, TARGET)[distances(kind, TARGET) <= 9000] / 1000
    assert_allclose(sphere.sortby("source_row").Coordinates, expected, atol=1e-9)


def test_profiles_of_matter_count_the_coarse_matter(lake):
    edges = np.array([0, 0.3, 1, 7.5, 12])
    options = {"species": "matter", "bins": edges, "scale": 1, "center": "position"}
    table = lake.apply(cl.stats.profiles, where="is_target", **options)
    for density, zoom in zip(table.density.values, ZOOMS.values(), strict=True):
        masses = [
            np.histogram(distances(k, TARGET, zoom), 1000 * edges, weights=zoom.masses(k))[0]
            for k in range(3)
        ]
        assert masses[2][-1] > masses[1][-1]
        assert_allclose(density * 4 / 3 * np.pi * np.diff(edges**3), 1e10 * sum(masses), rtol=1e-6)


def test_y_of_the_target(one):
    gas = {name: values.astype(float) for name, values in ZOOM.data["PartType0"].items()}
    electrons = 0.76 * gas["Masses"] * 1e10 * plain.SUN / H * gas["ElectronAbundance"]
    energy = 2e10 / 3 * gas["InternalEnergy"] * 1.3156 / (1.0789 + gas["ElectronAbundance"])
    counted = (distances(0, TARGET) <= R200[TARGET]) & (gas["StarFormationRate"] == 0)
    area = plain.THOMSON / plain.ELECTRON_ENERGY * (electrons * energy)[counted].sum()
    [y] = one.apply(cl.stats.compton_y, where="is_target").Y.values
    assert y == pytest.approx(area / (1000 * plain.KILOPARSEC) ** 2, rel=1e-4)


def reference_radii(kind):
    positions = ZOOM.data[f"PartType{kind}"]["Coordinates"]
    return cKDTree(positions, boxsize=SIZE).query(positions, [32])[0][:, 0]


@pytest.mark.parametrize("rows_in_a_tree", [10**6, 1500])
@pytest.mark.parametrize("kind", range(3))
def test_radii_are_exact_across_the_edge_of_the_region(one, kind, rows_in_a_tree):
    species = f"PartType{kind}"
    with mock.patch.object(radii_kernels, "_MAX_TREE_ROWS", rows_in_a_tree):
        radii = one.box().radii(species, units="code")
    assert_allclose(in_source_order(one, species, radii), reference_radii(kind), rtol=2e-7)


def test_a_stamp_has_the_spheres_of_all_matter_that_reach_it(one):
    width, pixels = 16_000, 4
    stamp = one.apply(cl.stats.stamps, fields="Mtot", where="is_target", width=16, pixels=pixels)
    expected, pixel = np.zeros((3, pixels, pixels)), width / pixels
    for kind in range(3):
        offsets, radii, masses = (
            ZOOM.offsets(kind, TARGET),
            reference_radii(kind),
            ZOOM.masses(kind),
        )
        for row in np.flatnonzero(abs(offsets[:, 2]) < width / 2):
            center = offsets[row, :2] / pixel + pixels / 2
            (u, v), shares = plain.sphere_shares(center, radii[row] / pixel)
            on_u, on_v = ((along >= 0) & (along < pixels) for along in (u, v))
            expected[kind][np.ix_(u[on_u], v[on_v])] += masses[row] * shares[np.ix_(on_u, on_v)]
    assert expected[2].sum() > 0.2 * expected.sum()
    assert_allclose(stamp.Mtot[0] * (16 / pixels) ** 2, 1e10 * expected.sum(axis=0), rtol=1e-3)


def test_a_map_of_a_region_equals_the_stamp(one):
    center = GROUPS["GroupPos"][TARGET].astype(float) / 1000
    image = one.maps("Mtot", 8, 1, axis="z", center=center, width=16).Mtot
    stamp = one.apply(cl.stats.stamps, fields="Mtot", where="is_target", width=16, pixels=8).Mtot
    assert_allclose(image.squeeze(), stamp.squeeze(), rtol=1e-4)


# Many halos in a few cells


@pytest.mark.parametrize("kernel", ["sphere", "spline"])
def test_stamps_of_many_halos_do_not_depend_on_grouping_by_radius(one, kernel):
    options = {"fields": "Mtot", "pixels": 5, "rotation": "random", "kernel": kernel}
    grouped = cl.stats.stamps(one.box(), **options).Mtot
    with mock.patch.object(stamp_views, "_MANY_VIEWS", 10**6):
        assert_allclose(grouped, cl.stats.stamps(one.box(), **options).Mtot, rtol=1e-5)
    assert ZOOM.halos >= stamp_views._MANY_VIEWS and (grouped > 0).all()


@pytest.mark.parametrize("shape", ["members", "subhalo", "sphere", "cuboid"])
def test_crowded_cutouts_test_few_rows_and_find_the_same(one, shape):
    ids = np.tile(np.arange(2, ZOOM.halos), 3)
    region = {
        "members": {"halo": ids},
        "subhalo": {"subhalo": ids},
        "sphere": {"halo": ids, "radius": "Group_R_Crit200"},
        "cuboid": {"halo": ids, "width": [300, 500, SIZE]},
    }[shape]
    select, tested = aperture_scan.ApertureScan._select, []

    def counting_select(scan, number, spans, selectors):
        tested[-1] += np.diff(spans).sum()
        return select(scan, number, spans, selectors)

    def rows_found(tests_per_row):
        tested.append(0)
        with mock.patch.object(crowded_layers, "_TESTS_PER_ROW", tests_per_row):
            found = dict(one.box().cutouts("dm", [], units="code", **region))
        return [found[n].source_row.values.tolist() for n in range(len(ids))]

    with (
        mock.patch.object(aperture_scan.ApertureScan, "_select", counting_select),
        mock.patch.multiple(crowded_layers, _FEW_ROWS=0, _CANDIDATE_COST=1),
    ):
        indexed = rows_found(0)
        assert indexed == rows_found(np.inf) and all(indexed)
    assert tested[0] < tested[1] / 3


def test_cutouts_are_counted_before_they_are_divided_among_passes(one):
    region = {"halo": np.arange(2, ZOOM.halos), "radius": "0.2 * Group_R_Crit200"}
    with (
        mock.patch.object(cutouts, "_MAX_PENDING_BYTES", 2000),
        mock.patch.object(cutouts, "_join_pieces", wraps=cutouts._join_pieces) as passes,
    ):
        found = dict(one.box().cutouts("dm", "Masses", **region))
    expected = [(distances(1, n) <= 0.2 * R200[n]).sum() for n in region["halo"]]
    assert [found[n].sizes["particle"] for n in sorted(found)] == expected
    assert passes.call_count == 1


# What is refused


AROUND_HALOS = {"aperture_sum", "compton_y", "contamination", "match_halos", "profiles", "stamps"}
OF_OTHER_INPUTS = {*OF_MESHES, "subhalo_temperatures"}
AROUND_HALOS |= {"aperture_photometry", "sz_stack"}
AROUND_HALOS |= {"closure_radius", "enclosed_masses"}
OPTIONS = {
    "field_pdf": {"field": "Mgas", "pixels": 4, "bins": [1e3, 1e15]},
    "field_spectrum": {"field": "Mgas", "pixels": 4},
    "maps": {"fields": "Mgas", "pixels": 4},
    "grids": {"fields": "Mgas", "pixels": 4, "center": (1, 1, 1), "width": 200},
    "relation": {"kind": "halos", "x": "GroupMass", "y": "GroupMass", "limits": (1e8, 1e16)},
}
OF_WHOLE_BOXES = [
    name
    for name in cl.stats.__all__
    if name not in AROUND_HALOS | OF_OTHER_INPUTS and not name.startswith("published")
]


@pytest.mark.parametrize("name", OF_WHOLE_BOXES)
def test_a_statistic_of_the_whole_box_is_refused_with_advice(lake, one, name):
    statistic, options = getattr(cl.stats, name), OPTIONS.get(name, {})
    with particle_reads() as reads:
        with pytest.raises(cl.UsageError, match=r"GZ28_0.* is a zoom.*is_target"):
            statistic(one.box(), **options)
        if name not in ("mass_growth", "suppression"):  # which would first miss trees, or twins
            with pytest.raises(cl.UsageError, match="is a zoom"):
                lake.apply(statistic, **options)
    assert not reads


def test_photometry_of_a_zoom_needs_a_depth(one):
    target = {"fields": "tau", "where": "is_target", "radii": 0.5, "beam": 0.2}
    with pytest.raises(cl.UsageError, match=r"is a zoom.*depth="):
        one.apply(cl.stats.aperture_photometry, **target)
    assert one.apply(cl.stats.aperture_photometry, depth=2, compensated=False, **target).tau > 0


def test_other_uses_of_the_whole_box_are_refused(lake):
    for query in (
        lambda: lake.maps("Mgas", center=(1, 1, 1), width=5),  # no pixels
        lambda: lake.apply(cl.stats.mass_function, where="contamination == 0"),
        lambda: cl.learn.graphs_set(lake, labels="Omega0", split=cl.learn.Split(by="name")),
    ):
        with pytest.raises(cl.UsageError, match="is a zoom"):
            query()


def test_summaries_work_once_resolved_halos_or_particles_are_chosen(lake, one):
    options = OPTIONS["relation"] | {"bins": 1, "where": "contamination == 0"}
    counts = lake.apply(cl.stats.relation, **options).counts
    assert counts.values.ravel().tolist() == [zoom.halos - 3 for zoom in ZOOMS.values()]
    phases = one.apply(cl.stats.phase_diagram, where="is_target", outside="nearest")
    assert float(phases.sum()) == pytest.approx(1e10 * GROUPS["GroupMassType"][TARGET, 0], rel=1e-5)
