"""The filter language: comparisons and arithmetic on named columns, never run as Python."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from camels_lake.errors import UsageError, listing, short_repr
from camels_lake.limits import EXPRESSION, NESTING

Lookup = Callable[[str], Any]  # gives a column, or one number for all rows
Value = Callable[[Lookup], Any]

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ORDERINGS = ast.Lt, ast.LtE, ast.Gt, ast.GtE
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE, ast.Eq: ast.Eq}
# The first three keep whole numbers whole, so that IDs above 2^53 stay exact.
_EXACT: dict[type, np.ufunc] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mod: np.mod}
_ROUNDED: dict[type, np.ufunc] = {ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power}
_WHOLE: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
}
_WHOLE_BELOW = 2**63
_FUNCTIONS = {
    n: getattr(np, n) for n in ("log10", "log", "exp", "sqrt", "abs", "isfinite", "isnan")
}
_WORDS = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "~": " not ", "\u2212": "-"}
_TOKEN = re.compile(r"`(?P<quoted>[^`]+)`|&&?|\|\|?|[~\u2212]|\s")


@dataclass(frozen=True)
class ColumnBound:
    """A comparison of one column with a number, which every row that passes must meet."""

    name: str
    comparison: type
    bound: Value
    bound_names: frozenset[str]
    text: str  # of the whole condition

    def admits(self, least: np.ndarray, greatest: np.ndarray, lookup: Lookup) -> np.ndarray:
        """Whether each range of values could hold a row that passes."""

        def test(lookup: Lookup) -> np.ndarray:
            bound = self.bound(lookup)
            if self.comparison is ast.Eq:
                return (_widened(least) <= bound) & (bound <= _widened(greatest))
            end = least if self.comparison in (ast.Lt, ast.LtE) else greatest
            return _COMPARISONS[self.comparison](_widened(end), bound)

        return _worked_out(test, lookup, self.text)


@dataclass(frozen=True)
class Expression:
    text: str
    names: tuple[str, ...]
    column_bounds: tuple[ColumnBound, ...]
    _value: Value
    is_name: bool
    is_comparison: bool  # of two sides, so that a limit of it is the whole condition

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.text,)

    def evaluate(self, lookup: Lookup) -> Any:
        return _worked_out(self._value, lookup, self.text)

    def test(self, lookup: Lookup) -> np.ndarray:
        return _truth(self.evaluate(lookup), self.text)


def parse(text: str) -> Expression:
    """Names that are not Python words go in backticks, as in pandas."""
    if not isinstance(text, str):
        raise UsageError(f"Expected text such as 'Group_M_Crit200 > 1e13', not {short_repr(text)}.")
    EXPRESSION.check_length("The expression", text)
    return _parse(text)


@lru_cache(256)
def _parse(text: str) -> Expression:
    quoted: dict[str, str] = {}

    def respell(token: re.Match[str]) -> str:
        if token["quoted"] is None:
            return _WORDS.get(token[0], " ")
        quoted[f"_quoted{len(quoted)}_"] = token["quoted"]
        return f" {next(reversed(quoted))} "

    try:
        source = _TOKEN.sub(respell, text.removeprefix("\ufeff")).strip()
        if "#" in source:  # Python would drop the rest as a comment
            raise SyntaxError("# has no meaning")
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", error)
        hint = " To test for equality, write ==." if re.search(r"[^<>=!]=[^=]", text) else ""
        raise UsageError(f"Cannot read {text!r}: {cause}.{hint}") from error
    compiler = _Compiler(text, quoted)
    value = compiler.value(tree)
    names = tuple(compiler.names)
    is_comparison = isinstance(tree, ast.Compare) and len(tree.ops) == 1
    limits, is_name = tuple(compiler.limits(tree)), compiler.name(tree) is not None
    return Expression(text, names, limits, value, is_name, is_comparison)


def _worked_out(value: Value, lookup: Lookup, text: str) -> Any:
    try:
        with np.errstate(all="ignore"):  # the logarithm of zero is an ordinary way to fail
            return value(lookup)
    except (OverflowError, TypeError) as error:
        raise UsageError(f"Cannot work out {text!r}: {error}.") from error


def _widened(values: Any) -> Any:
    """As a double, or NumPy would round a threshold to the column's single precision."""
    dtype = getattr(values, "dtype", None)
    short = dtype is not None and dtype.kind == "f" and dtype.itemsize < 8
    return values.astype(np.float64) if short else values


def _whole_or_double(values: Any) -> Any:
    """Short and unsigned integers would wrap around."""
    dtype = getattr(values, "dtype", None)
    return values.astype(np.int64) if dtype is not None and dtype.kind in "biu" else values


def _whole(node: ast.expr, depth: int) -> int | None:
    """The value of arithmetic on whole numbers alone: a double cannot tell 2**60 + 1 from 2**60."""
    match node:
        case ast.Constant(int() as number):
            return number
        case ast.BinOp(left, op, right) if type(op) in _WHOLE and depth < NESTING.most:
            one, other = _whole(left, depth + 1), _whole(right, depth + 1)
            if one is None or other is None or max(abs(one), abs(other)) > _WHOLE_BELOW:
                return None
            if isinstance(op, ast.Pow) and not 0 <= other * (one.bit_length() or 1) <= 128:
                return None
            return _WHOLE[type(op)](one, other)
    return None


def _truth(values: Any, text: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype != bool:
        raise UsageError(f"{text!r} has a number where a condition belongs. Compare it, as in > 0.")
    return values


class _Compiler:
    """Turns the allowed nodes of a syntax tree into closures."""

    def __init__(self, text: str, quoted: dict[str, str]) -> None:
        self.text, self.quoted = text, quoted
        self.names: dict[str, None] = {}

    def name(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(word):
                return self.quoted.get(word, word)
            case ast.Subscript(
                ast.Name(word), ast.Constant(int() | str() as part) | ast.Name(part)
            ):
                return f"{self.quoted.get(word, word)}[{part}]"
        return None

    def value(self, node: ast.expr, depth: int = 0, *, widen: bool = True) -> Value:
        if depth > NESTING.most:
            raise UsageError(f"An expression is at most {NESTING.most} operations deep.")

        def of(child: ast.expr) -> Value:
            return self.value(child, depth + 1)

        if (name := self.name(node)) is not None:
            self.names[name] = None
            return lambda lookup: _widened(lookup(name)) if widen else lookup(name)
        text = self.text
        if isinstance(node, ast.BinOp) and (whole := _whole(node, depth)) is not None:
            fitting = whole if abs(whole) < _WHOLE_BELOW else float(whole)
            return lambda lookup: fitting
        match node:
            case ast.Constant(int() | float() as number):
                return lambda lookup: number
            case ast.UnaryOp(ast.Not(), operand):
                inner = of(operand)
                return lambda lookup: ~_truth(inner(lookup), text)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                inner, sign = of(operand), -1 if isinstance(op, ast.USub) else 1
                return lambda lookup: sign * _whole_or_double(inner(lookup))
            case ast.BoolOp(op, values):
                parts = list(map(of, values))
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return lambda lookup: reduce(join, (_truth(p(lookup), text) for p in parts))
            case ast.BinOp(left, op, right) if type(op) in _EXACT:
                pair, exact = (of(left), of(right)), _EXACT[type(op)]
                return lambda lookup: exact(*(_whole_or_double(side(lookup)) for side in pair))
            case ast.BinOp(left, op, right) if type(op) in _ROUNDED:
                pair, rounded = (of(left), of(right)), _ROUNDED[type(op)]
                return lambda lookup: rounded(*(side(lookup) for side in pair), dtype=np.float64)
            case ast.Call(ast.Name(word), [argument], []) if word in _FUNCTIONS:
                inner, function = of(argument), _FUNCTIONS[word]
                return lambda lookup: function(np.asarray(inner(lookup), np.float64))
            case ast.Compare(
                left, [ast.In() | ast.NotIn() as op], [ast.List(row) | ast.Tuple(row)]
            ):
                inner, items, among = of(left), list(map(of, row)), isinstance(op, ast.In)
                return lambda lookup: _is_among(inner(lookup), [i(lookup) for i in items]) == among
            case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
                sides = [self.value(side, depth + 1, widen=False) for side in (left, *rest)]
                tests = list(map(type, ops))
                return lambda lookup: _chain(tests, [side(lookup) for side in sides])
        hint = " For a power, write **." if "^" in text else ""
        raise UsageError(
            f"{text!r} may hold only fields, parameters, numbers, + - * / ** %, comparisons, "
            f"and, or, not, in, and the functions {listing(_FUNCTIONS)}.{hint}"
        )

    def limits(self, node: ast.expr) -> Iterator[ColumnBound]:
        match node:
            case ast.BoolOp(ast.And(), values):
                for value in values:
                    yield from self.limits(value)
            case ast.Compare(left, ops, rest):
                for one, op, other in zip([left, *rest], map(type, ops), rest, strict=False):
                    if op in _MIRRORED:
                        yield from self._limit(one, op, other)
                        yield from self._limit(other, _MIRRORED[op], one)

    def _limit(self, column: ast.expr, comparison: type, bound: ast.expr) -> Iterator[ColumnBound]:
        if (name := self.name(column)) is not None:
            apart = _Compiler(self.text, self.quoted)
            yield ColumnBound(
                name, comparison, apart.value(bound), frozenset(apart.names), self.text
            )


def _is_among(values: Any, items: list[Any]) -> np.ndarray:
    return reduce(
        operator.or_, (values == item for item in items), np.zeros(np.shape(values), bool)
    )


def _chain(comparisons: list[type], sides: list[Any]) -> Any:
    return reduce(operator.and_, map(_compare, comparisons, sides, sides[1:]))


def _compare(comparison: type, left: Any, right: Any) -> Any:
    """Compare as doubles would. A single-precision column and a threshold need no conversion."""
    if comparison in _ORDERINGS and isinstance(left, float) and not isinstance(right, float):
        return _compare(_MIRRORED[comparison], right, left)
    is_single = isinstance(left, np.ndarray) and left.dtype == np.float32
    if not (comparison in _ORDERINGS and is_single and isinstance(right, float)):
        return _COMPARISONS[comparison](_widened(left), _widened(right))
    # No value lies between the threshold and its nearest single, so only that one needs a decision.
    nearest = np.float32(right)
    nearest_passes = _COMPARISONS[comparison](float(nearest), right)
    if comparison in (ast.Gt, ast.GtE):
        return left >= nearest if nearest_passes else left > nearest
    return left <= nearest if nearest_passes else left < nearest
