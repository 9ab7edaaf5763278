"""The expressions of `where=`, checked against NumPy's evaluation of the same text."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import camels_lake as cl
from camels_lake.where import parse

COLUMNS = {
    "mass": np.array([0, 0.5, 2, 3, np.nan, 40], "f4"),
    "count": np.array([0, 1, 2, 3, 200, 250], "u1"),
    "id": 2**60 + np.arange(6),
    "T/|U|": np.linspace(0, 1, 6),
    "parts[4]": np.arange(6.0),
    "parts[stars]": np.arange(6.0),
    "Omega0": 0.3,
}


def passing(text):
    """Return the rows of COLUMNS that pass a condition."""
    return np.flatnonzero(parse(text).test(COLUMNS.__getitem__)).tolist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("mass > 1 & count < 100", [2, 3]),  # Python would read 1 & count first
        ("(mass > 2) | ~(count > 0)", [0, 3, 5]),
        ("0.5 <= mass < 3", [1, 2]),
        ("mass > 10 * Omega0 - 0.5", [3, 5]),
        ("log10(mass) < 0", [0, 1]),
        ("count + count > 300", [4, 5]),  # would wrap around in eight bits
        ("-count < -2 and count - 201 < 0", [3, 4]),
        (f"id == {2**60 + 3}", [3]),
        (f"id - 1 in [{2**60}, {2**60 + 4}]", [1, 5]),
        ("count not in (0, 1, 2, 3)", [4, 5]),
        ("`T/|U|` > 0.7", [4, 5]),
        ("parts[4] == 1 or parts[stars] == 2 or parts['stars'] == 3", [1, 2, 3]),
        ("isnan(mass)", [4]),
        ("\ufeff mass\u00a0> \u22121\r\n\tand count == 1\n", [1]),
        ("mass > 9 ** 9 ** 9 ** 9", []),
        ("id == 2**60 + 3 or id == 4 * 2**58 + 1", [1, 3]),
        ("id < 2**62 + 2**62 and mass > 2**-1 and mass < 10**30", [2, 3, 5]),
        ("not`T/|U|`>0.1", [0]),
    ],
)
def test_conditions_select_the_expected_rows(text, rows):
    assert passing(text) == rows


def test_a_threshold_is_not_rounded_to_single_precision():
    mass = np.float32(1e13)  # a little under 1e13
    assert not parse("mass >= 1e13").test(lambda name: np.array([mass])).any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "may contain only"),
        ("mass.real > 0", "may contain only"),
        ("[m for m in mass]", "may contain only"),
        ("mass > '1'", "may contain only"),
        ("mass > 10^13", r"write \*\*"),
        ("mass = 1", "write =="),
        ("mass > 1 # and count > 2", "no meaning"),
        ("", "Cannot read"),
        ("mass\0", "Cannot read"),
        ("mass and count > 1", "where a condition belongs"),
        ("mass", "where a condition belongs"),
        (f"id + {10**30} > 0", "Cannot evaluate"),
        ("(" * 500 + "mass" + ")" * 500, "Cannot read"),
        ("-" * 500 + "mass", "operations deep"),
        ("mass > " + "1" * 2000, "at most 2,000"),
        (1e13, "Expected text"),
    ],
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(cl.UsageError, match=message):
        passing(text)


# Each strategy gives a text, and what plain NumPy makes of it in double precision.
_RANDOM = np.random.default_rng(0).integers(-6, 7, (4, 60))
TABLE = {
    "x": np.append(_RANDOM[0, 4:] / 10, [np.nan, np.inf, -np.inf, 1e13]).astype("f4"),
    "y": _RANDOM[1] / 2,
    "n": (_RANDOM[2] * 21).astype("i1"),
    "u v": (_RANDOM[3] % 256).astype("u1"),
}
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
FUNCTIONS = {"-": np.negative, "abs": np.abs, "sqrt": np.sqrt, "log10": np.log10}
TESTS = {"<": np.less, "<=": np.less_equal, "==": np.equal, "!=": np.not_equal, ">": np.greater}
TESTS[">="] = np.greater_equal
LOGIC = {"and": np.logical_and, "&": np.logical_and, "or": np.logical_or, "|": np.logical_or}


def applied(form, operations, *operands):
    """Return a strategy that applies one of `operations` to operands, as (text, values)."""

    def build(symbol, *parts):
        with np.errstate(all="ignore"):
            values = operations[symbol](*(values for _, values in parts))
        return form.format(symbol, *(text for text, _ in parts)), values

    return st.builds(build, st.sampled_from(list(operations)), *operands)


columns = st.sampled_from([(f"`{name}`", values.astype(float)) for name, values in TABLE.items()])
constants = st.sampled_from([(text, float(text)) for text in ["1", "0.1", "-0.3", "250", "1e13"]])
numbers = st.recursive(
    columns | constants,
    lambda inner: (
        applied("({1} {0} {2})", ARITHMETIC, inner, inner)
        | applied("{0}({1})", FUNCTIONS, inner)
        | applied("({1}){0}2", {"**": np.square}, inner)
        | applied("({1} {0} 7)", {"%": lambda values: values % 7}, inner)
    ),
    max_leaves=4,
)
conditions = st.recursive(
    applied("{1} {0} {2}", TESTS, numbers, numbers)
    | applied("{1}{0}{2}", TESTS, columns, constants)
    | applied("{1} {0} {2} <= {3}", {"<": lambda a, b, c: (a < b) & (b <= c)}, *[numbers] * 3)
    | applied("{1} {0} [1, -2]", {"not in": lambda values: ~np.isin(values, [1, -2])}, numbers)
    | applied("{0}({1})", {"isnan": np.isnan, "isfinite": np.isfinite}, numbers),
    lambda inner: (
        applied("({1} {0} {2})", LOGIC, inner, inner)
        | applied("{0}({1})", dict.fromkeys(["not", "~"], np.logical_not), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(conditions)
def test_rows_pass_as_in_numpy_and_limits_exclude_none_of_them(condition):
    text, expected = condition[0], np.broadcast_to(condition[1], 60)
    expression, lookup = pickle.loads(pickle.dumps(parse(text))), TABLE.__getitem__
    assert (expression.test(lookup) == expected).all()
    for limit in expression.column_bounds:
        assert limit.admits(lookup(limit.name), lookup(limit.name), lookup)[expected].all()


tokens = st.sampled_from([*"xyn019.e()[],+-*/%<>=!&|~`'\\ \n", "**", " in ", " not ", "abs"])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(tokens, max_size=9).map("".join))
def test_any_text_gives_a_verdict_for_each_row_or_a_message(text):
    try:
        verdicts = parse(text).test(lambda name: TABLE.get(name, TABLE["x"]))
    except cl.UsageError as error:
        assert repr(text) in str(error)
    else:
        assert verdicts.dtype == bool and verdicts.shape in [(), (60,)]


@pytest.mark.parametrize("comparison", ["<", "<=", ">", ">=", "==", "!="])
@pytest.mark.parametrize("threshold", [0.1, 0.7, 0.5, 1e-50, -1e-50, 1e300, -1e300, np.nan])
def test_single_precision_is_compared_exactly_beside_the_threshold(comparison, threshold):
    with np.errstate(over="ignore"):
        nearest, ends = np.float32(threshold), np.array([-np.inf, np.inf], "f4")
    values = np.array([nearest, *np.nextafter(nearest, ends), *ends, np.nan], "f4")
    for text in (f"x {comparison} t", f"t {comparison} x"):
        expected = [eval(text, {"x": x, "t": threshold}) for x in values.tolist()]
        assert parse(text).test({"x": values, "t": threshold}.__getitem__).tolist() == expected
