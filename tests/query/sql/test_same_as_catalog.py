"""SQL and Polars give the rows and values of `catalog`."""

import operator
from typing import NamedTuple

import h5py
import numpy as np
import polars as pl
import pytest

import camels_lake as cl
from camels_lake.box.catalogs import cuts
from camels_lake.query.sql import batches
from camels_lake.query.sql.names import plain_name

OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS |= {"==": operator.eq}
FIELDS = {
    "halos": ["GroupMass", "Group_R_Crit200", "GroupPos[x]", "GroupLen", "GroupFirstSub"],
    "subhalos": ["SubhaloMassType[stars]", "SubhaloLenType[dm]", "SubhaloIDMostbound"],
}
EXTRA_FIELDS = {"halos": ["SubhaloMass", "Omega0"], "subhalos": ["Group_R_Crit200", "h"]}


class Condition(NamedTuple):
    where: str
    sql: str
    polars: pl.Expr


def random_comparison(rng, frame):
    """Compare a column with one of its own values, or with a number very close to it."""
    field = rng.choice(frame.columns)
    name, values = plain_name(field), frame[field].dropna().tolist()
    low, high = sorted(values[n] for n in rng.integers(len(values), size=2))
    if isinstance(low, float):
        low *= 1 + [-1e-12, 0, 1e-12][rng.integers(3)]
    if rng.random() < 0.2:
        sql = f"{name} between {low} and {high}"
        return Condition(f"{low} <= {field} <= {high}", sql, pl.col(name).is_between(low, high))
    symbol = rng.choice(list(OPERATORS))
    expression = OPERATORS[symbol](pl.col(name), low)
    if rng.random() < 0.2 and field != "SubhaloIDMostbound":  # which neither can push down
        text = f"abs({{}}) {symbol} {low}".format
        return Condition(text(field), text(name), OPERATORS[symbol](pl.col(name).abs(), low))
    return Condition(f"{field} {symbol} {low}", f"{name} {symbol} {low}", expression)


def random_condition(rng, frame, depth=2):
    if not depth or rng.random() < 0.3:
        return random_comparison(rng, frame)
    first, second = (random_condition(rng, frame, depth - 1) for _ in range(2))
    word, join = ("and", operator.and_) if rng.random() < 0.65 else ("or", operator.or_)
    texts = (f"({first[n]}) {word} ({second[n]})" for n in range(2))
    return Condition(*texts, join(first.polars, second.polars))


def assert_same(columns, expected):
    for field in expected:
        values = np.asarray(columns[plain_name(field)])
        assert values.dtype.kind in (expected[field].to_numpy().dtype.kind, "U"), field
        np.testing.assert_array_equal(values, expected[field].to_numpy(), field)


@pytest.mark.parametrize(
    ("kind", "units", "count"),
    [
        ("halos", "physical", 10),
        ("subhalos", "comoving", 10),
        pytest.param("halos", "comoving", 60, marks=pytest.mark.slow),
        pytest.param("subhalos", "code", 60, marks=pytest.mark.slow),
    ],
)
def test_random_conditions(lake, kind, units, count, monkeypatch):
    if kind == "halos":
        monkeypatch.setattr(cuts, "_BLOCK_ROWS", 30)
        for name, value in {"_BOXES_AT_ONCE": 3, "_FEWEST_ROWS": 20, "_MOST_ROWS": 25}.items():
            monkeypatch.setattr(batches, name, value)
    rng, fields = np.random.default_rng(count), [*FIELDS[kind], *EXTRA_FIELDS[kind]]
    whole = cl.to_pandas(lake.catalog(kind, fields, units=units))[[*fields, "id", "redshift"]]
    scan = lake.scan(kind, extra_fields=EXTRA_FIELDS[kind], units=units)
    lengths = set()
    for _ in range(count):
        where, sql, expression = random_condition(rng, whole)
        expected = cl.to_pandas(lake.catalog(kind, fields, where, units=units))
        names = ", ".join(map(plain_name, expected))
        assert_same(lake.sql(f"select {names} from {kind} where {sql}", units=units).df(), expected)
        assert_same(scan.filter(expression).collect(), expected)
        lengths.add(len(expected))
    assert len(lengths) > count / 3


def test_values_are_those_of_the_files(root, lake):
    query = "select GroupVel_y, Group_R_Crit200 from halos where run = 'CV_2' and snapshot = 61"
    found = lake.sql(query, units="physical").df()
    with h5py.File(next(root.glob("release/**/CV_2/groups_061.hdf5"))) as file:
        a, h, groups = 0.5, 0.58, file["Group"]
        np.testing.assert_allclose(found.GroupVel_y, groups["GroupVel"][:, 1] / a, 1e-14)
        radii = groups["Group_R_Crit200"][:] * 1e-3 * a / h
        np.testing.assert_allclose(found.Group_R_Crit200, radii, 1e-6)


def test_nan_is_null_so_that_it_fails_cuts_and_is_left_out_of_means(lake):
    radii = lake.catalog("halos", "Group_R_Crit200").Group_R_Crit200.values.astype(float)
    query = "select count(*), count(r), count(*) filter (r > 0), avg(r) from {}"
    [found] = lake.sql(query.format("(select Group_R_Crit200 r from halos)")).fetchall()
    known = np.isfinite(radii).sum()
    assert known < len(radii)
    assert found == (len(radii), known, known, pytest.approx(np.nanmean(radii), 1e-12))
    assert lake.scan("halos").collect()["Group_R_Crit200"].null_count() == len(radii) - known


def test_narrow_integers_do_not_overflow(lake):
    cubes = lake.catalog("halos", "GroupLen").GroupLen.values.astype(int) ** 3
    assert cubes.max() > 2**31
    length = pl.col("GroupLen")
    assert (
        lake.scan("halos").select((length * length * length).max()).collect().item() == cubes.max()
    )
    assert lake.sql("select max(GroupLen * GroupLen * GroupLen) from halos").fetchall() == [
        (cubes.max(),)
    ]


@pytest.mark.parametrize(
    "query",
    [
        "select count(*) from halos",
        "select run, id from halos where not (Group_R_Crit200 > 0.4) and set != 'LH'",
        "select run, id from halos where Group_R_Crit200 is not null and run = 'CV_2'",
        "select run, id from halos where Group_R_Crit200 is null or run = 'CV_2'",
        "select run, id from halos where id in (1, 3, 9) and run in ('CV_0', 'LH_3', 'a AND b')",
        "select run, id from halos where run like 'CV_1%' and snapshot in (3, 90) and redshift < 1",
        "select * from (select GroupLen as id, id as GroupLen from halos) where GroupLen > 30",
        "select id from halos where GroupMass > 1e13 union all select id from halos where id > 60",
        "select count(*) from halos a join halos b using (run, snapshot) where a.GroupMass > 1e13",
        "select run, (select count(*) from halos) from halos where GroupMass > 5e13",
        "with h as materialized (from halos) select count(*) from h a, h b where a.GroupLen > 1000",
        "select * from (select id, GroupMass m, count(*) over () from halos) where m > 1e13",
        "select * from (select GroupMass m from halos order by m limit 200) where m > 1e12",
        "select run, count(id) from runs left join (from halos where GroupMass > 7e13) using (run) "
        "group by run",
        "select run from runs anti join (from halos where GroupMass > 7e13) using (run)",
        "with halos as (select id, -GroupMass as GroupMass from Halos) from halos "
        "where GroupMass > -1e11",
        "pivot (select run, set from halos where GroupMass > 1e13) on set",
    ],
)
def test_pushdown_changes_no_answer(lake, query):
    copies = {name: lake.sql(f"from {name}").to_arrow_table() for name in ("halos", "runs")}
    copies["Halos"] = copies["halos"]
    expected = lake.sql(query, tables=copies).fetchall()
    assert expected
    assert sorted(lake.sql(query).fetchall()) == sorted(expected)


@pytest.mark.parametrize(
    "steps",
    [
        lambda frame: frame.select(pl.len()),
        lambda frame: frame.head(45).filter(pl.col("GroupMass") > 1e12),
        lambda frame: frame.filter(pl.col("GroupMass") > 1e12).head(45),
        lambda frame: frame.head(0),
        lambda frame: frame.sort("GroupMass", "snapshot").head(3),
        lambda frame: frame.join(frame.filter(id=50).select("run"), "run", how="semi").max(),
        lambda frame: frame.filter(pl.col("GroupMass") > 1e30),
        lambda frame: frame.filter(pl.lit(1e12) < pl.col("GroupMass"), pl.col("id") < 2.5),
        lambda frame: frame.filter(~(pl.col("Group_R_Crit200") > 0.4), pl.col("set") != "LH"),
        lambda frame: frame.filter(pl.col("Group_R_Crit200").is_null() | (pl.col("run") == "CV_2")),
        lambda frame: frame.filter(pl.col("run").str.ends_with("0"), pl.col("redshift") > 0.5),
        lambda frame: frame.filter(pl.col("GroupMass") > pl.col("GroupMass").mean()),
        lambda frame: frame.filter(pl.col("snapshot") == pl.col("snapshot").max()).select("id"),
    ],
)
def test_pushdown_changes_no_frame(lake, steps):
    scan = lake.scan("halos")
    assert steps(scan).collect().equals(steps(scan.collect().lazy()).collect())
