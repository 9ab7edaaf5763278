"""The parser of text catalogs, against NumPy's to the last bit."""

from decimal import Context, Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from camels_lake.errors import SourceError
from camels_lake.sources.formats import large_text


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    """A function that writes tokens to a file, one to a line, and returns them parsed."""
    path = tmp_path_factory.mktemp("numbers") / "column"

    def parsed(tokens, dtype="float64"):
        path.write_text("".join(f"{token}\n" for token in tokens))
        return np.asarray(large_text.read_body(path, 0, {"x": dtype}).columns["x"])

    return parsed


def assert_same_bits(parse, tokens, dtype="float64"):
    """Assert that the parser gives the same bits for each token as `numpy.loadtxt`."""
    expected, actual = np.loadtxt(tokens, dtype, ndmin=1), parse(tokens, dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert [tokens[n] for n in np.flatnonzero(actual.view("u8") != expected.view("u8"))] == []


def any_floats(rng, count):
    """Return up to `count` finite floats with random bits."""
    values = rng.integers(0, 2**64, count, "u8").view("f8")
    return values[np.isfinite(values)].tolist()


@pytest.mark.parametrize("form", ["%.3e", "%g", "%.15g", "%.17g", "%.18E", "%.24e", "%f", "%.0f"])
def test_printed_floats_of_any_size(parse, form):
    rng = np.random.default_rng(0)
    usual = rng.normal(size=5000) * 10.0 ** rng.integers(-25, 25, 5000)
    assert_same_bits(parse, [form % value for value in [*usual, *any_floats(rng, 3000)]])


def test_random_digits_with_the_point_anywhere(parse):
    rng, tokens = np.random.default_rng(1), []
    for count in range(1, 70):
        for digits in rng.integers(ord("0"), ord("9") + 1, (300, count), "u1"):
            token, point = digits.tobytes().decode(), rng.integers(0, count + 1)
            exponent = ["", f"e{rng.integers(-30, 30)}", f"E{rng.integers(-400, 400):+04}"]
            tokens.append(f"{token[:point]}.{token[point:]}{exponent[len(tokens) % 3]}")
    assert_same_bits(parse, tokens)


@pytest.mark.parametrize("digits", [17, 18, 19, 20, 21, 25, 50, 800])
def test_numbers_next_to_halfway_between_two_floats(parse, digits):
    exact, rounded, tokens = Context(prec=1200), Context(prec=digits), []
    rng = np.random.default_rng(digits)
    for value in [*any_floats(rng, 1000), *rng.uniform(2**53, 2**64, 200).tolist()]:
        halfway = exact.divide(exact.add(Decimal(value), Decimal(np.nextafter(value, 0))), 2)
        near = rounded.plus(halfway)
        tokens += map(str, [rounded.next_minus(near), near, rounded.next_plus(near)])
    assert_same_bits(parse, tokens)


def test_the_ends_of_the_range_and_special_values(parse):
    tokens = """0 -0 -0.0e5 0e999 +1. -.5 1.e5 007 1e0000001 1e22 1e23 9007199254740993
        9007199254740992e22 4.9e-324 2.4703282292062327e-324 2.4703282292062328e-324 1e-999
        2.2250738585072011e-308 2.2250738585072014e-308 1.7976931348623157e308
        1.7976931348623158e308 1.7976931348623159e308 1e309 -1e99999999999999999999
        0.99999999999999999 18446744073709551616 nan -nan +NaN inf -inf INF -Infinity"""
    assert_same_bits(parse, tokens.split() + [f"1e{power}" for power in range(-330, 312)])


def test_integers_keep_every_digit(parse):
    rng = np.random.default_rng(2)
    values = rng.integers(-(2**63), 2**63, 5000) >> rng.integers(0, 64, 5000)
    ends = [2**53 + 1, 2**63 - 1, -(2**63), "+5", "-0", "0" * 70 + "12"]
    assert_same_bits(parse, list(map(str, [*values, *ends])), "int64")


@pytest.mark.parametrize("token", [2**63, -(2**63) - 1, 2**64 + 1, "9" * 5000, "1.0", "nan", "1_0"])
def test_what_no_int64_holds_is_refused(parse, token):
    with pytest.raises(SourceError, match=r"line 2, has .* for x, not a 64-bit integer"):
        parse([1, token], "int64")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"0159+-..eE,x/:é", "nan", "inf"]), min_size=1, max_size=6))
def test_a_token_is_refused_exactly_if_numpy_refuses_it(parse, pieces):
    token = "".join(pieces)
    for dtype in ("float64", "int64"):
        try:
            np.array([token]).astype(dtype)
        except ValueError:
            with pytest.raises(SourceError, match="line 1, has"):
                parse([token], dtype)
        else:
            assert_same_bits(parse, [token], dtype)


def test_usual_numbers_are_not_left_to_python(parse, monkeypatch):
    """Python would give the same values, but slowly and on one core."""
    monkeypatch.delattr(large_text, "_python_value")
    values = np.random.default_rng(3).lognormal(0, 60, 2000)
    assert_same_bits(parse, [f"{value:.17g}" for value in values] + ["nan", "-inf", "0e-30"])


@pytest.mark.parametrize("columns", [1, 31, 32, 33, 200])
def test_dense_lines_of_any_width_and_a_choice_of_columns(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(large_text, "BLOCK_BYTES", 20_000)
    values = np.random.default_rng(columns).integers(0, 10, (150, columns))
    lines = [" ".join(map(str, row)) + "\n" for row in values]
    lines.insert(63, "#" + " x" * 999 + "\n")
    (path := tmp_path / "table").write_text("".join(lines))
    dtypes = {f"c{column}": "int64" for column in range(columns)}
    body = large_text.read_body(path, 0, dtypes, keep=list(dtypes)[::2])
    np.testing.assert_array_equal(list(body.columns.values()), values.T[::2])
    assert body.comments == 1


def test_a_control_character_is_shown_in_its_token(parse):
    with pytest.raises(SourceError, match=r"line 1, has '1\\x1f5' for x"):
        parse(["1\x1f5"])


def test_the_first_bad_line_is_named_even_in_a_column_that_is_not_kept(tmp_path):
    (path := tmp_path / "table").write_text("1 2\n3 y\nx 4\n5\n")
    with pytest.raises(SourceError, match="line 2, has 'y' for b"):
        large_text.read_body(path, 0, {"a": "int64", "b": "float64"}, keep=["a"])
