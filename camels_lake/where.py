"""Parse and evaluate expressions such as `Group_M_Crit200 > 1e13`, for `where=` and `by=`.

An expression has comparisons and arithmetic on named columns. It is never run as Python.
"""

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

Lookup = Callable[[str], Any]  # maps a name to its column, or to one number for all rows
Evaluator = Callable[[Lookup], Any]

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ORDERINGS = ast.Lt, ast.LtE, ast.Gt, ast.GtE
# The comparison that says the same with its two sides swapped.
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE, ast.Eq: ast.Eq}
# These operators keep integers as integers, so that IDs above 2^53 stay exact.
_EXACT_OPERATORS: dict[type, np.ufunc] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mod: np.mod}
_FLOAT_OPERATORS: dict[type, np.ufunc] = {
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_INTEGER_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
}
_INTEGER_LIMIT = 2**63
_FUNCTIONS = {
    n: getattr(np, n) for n in ("log10", "log", "exp", "sqrt", "abs", "isfinite", "isnan")
}
_PYTHON_SPELLINGS = {
    "&": " and ",
    "&&": " and ",
    "|": " or ",
    "||": " or ",
    "~": " not ",
    "\u2212": "-",
}
_TOKEN = re.compile(r"`(?P<quoted>[^`]+)`|&&?|\|\|?|[~\u2212]|\s")


@dataclass(frozen=True)
class ColumnBound:
    """A comparison such as `GroupMass > 1e13` that every row must meet to pass a condition.

    It lets a reader skip the chunks whose least and greatest values rule out all their rows.
    """

    name: str
    comparison: type
    bound: Evaluator
    bound_names: frozenset[str]
    text: str  # the whole condition, for messages

    def admits(self, least: np.ndarray, greatest: np.ndarray, lookup: Lookup) -> np.ndarray:
        """Return, for each range from `least` to `greatest`, whether a value in it could pass.

        `lookup` gives the values of the names in the bound.
        """

        def test(lookup: Lookup) -> np.ndarray:
            """Compare the bound with the end of each range that is likeliest to pass."""
            bound = self.bound(lookup)
            if self.comparison is ast.Eq:
                return (_as_double(least) <= bound) & (bound <= _as_double(greatest))
            end = least if self.comparison in (ast.Lt, ast.LtE) else greatest
            return _COMPARISONS[self.comparison](_as_double(end), bound)

        return _evaluate_checked(test, lookup, self.text)


@dataclass(frozen=True)
class Expression:
    """A parsed expression, which can be evaluated on any columns.

    `cl.box.parse` makes one.

    Attributes
    ----------
    text : str
        The expression as it was written.
    names : tuple of str
        The columns and parameters that it uses.
    is_name : bool
        Whether the expression is just one name.

    Examples
    --------
    >>> cl.box.parse("GroupMass").is_name, cl.box.parse("2 * GroupMass").is_name
    (True, False)
    """

    text: str
    names: tuple[str, ...]
    column_bounds: tuple[ColumnBound, ...]  # the comparisons of single columns that it implies
    _evaluator: Evaluator
    is_name: bool
    # Whether it is a single comparison, so that one of its bounds is the whole condition.
    is_comparison: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the text, which is parsed again, since closures cannot be pickled."""
        return parse, (self.text,)

    def evaluate(self, lookup: Lookup) -> Any:
        """Return the expression's value for each row, or one number if it uses no column.

        :meta private:
        """
        return _evaluate_checked(self._evaluator, lookup, self.text)

    def test(self, lookup: Lookup) -> np.ndarray:
        """Return whether each row passes. Raise a UsageError if the expression is not a condition.

        :meta private:
        """
        return _as_condition(self.evaluate(lookup), self.text)


def parse(text: str) -> Expression:
    """Parse an expression of named columns, such as a condition for `where=`.

    The text is never run as Python. Reads no data, and does not check that the names exist.

    Parameters
    ----------
    text
        The expression. It may use names, numbers, `+ - * / ** %`, comparisons, `and`, `or`, `not`,
        `in`, and the functions log10, log, exp, sqrt, abs, isfinite and isnan. Names that are not
        Python identifiers go in backticks, as in pandas.

    Returns
    -------
    Expression
        The parsed expression, for `cl.box.evaluate_expression` or `cl.box.values_in_range`.

    Raises
    ------
    UsageError
        If the text is not such an expression.

    Examples
    --------
    >>> cl.box.parse("GroupPos[x] < 10 and GroupMass > 1e12").names
    ('GroupPos[x]', 'GroupMass')
    """
    if not isinstance(text, str):
        raise UsageError(f"Expected text such as 'Group_M_Crit200 > 1e13', not {short_repr(text)}.")
    EXPRESSION.check_length("The expression", text)
    return _parse(text)


@lru_cache(256)
def _parse(text: str) -> Expression:
    """Compile text, whose type and length have been checked, into a cached `Expression`.

    `&`, `|` and `~` are read as `and`, `or` and `not`. Invalid text raises `UsageError`.
    """
    quoted: dict[str, str] = {}

    def respell(token: re.Match[str]) -> str:
        """Return Python's spelling of a token, or a placeholder for a name in backticks.

        The placeholder and its name are added to `quoted`.
        """
        if token["quoted"] is None:
            return _PYTHON_SPELLINGS.get(token[0], " ")
        placeholder = f"_quoted{len(quoted)}_"
        quoted[placeholder] = token["quoted"]
        return f" {placeholder} "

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
    evaluator = compiler.compile(tree)
    names = tuple(compiler.names)
    is_comparison = isinstance(tree, ast.Compare) and len(tree.ops) == 1
    bounds, is_name = tuple(compiler.column_bounds(tree)), compiler.name(tree) is not None
    return Expression(text, names, bounds, evaluator, is_name, is_comparison)


def _evaluate_checked(evaluator: Evaluator, lookup: Lookup, text: str) -> Any:
    """Run an evaluator without NumPy's warnings, and turn arithmetic faults into a UsageError."""
    try:
        with np.errstate(all="ignore"):  # a row may simply fail on the logarithm of zero
            return evaluator(lookup)
    except (OverflowError, TypeError) as error:
        raise UsageError(f"Cannot evaluate {text!r}: {error}.") from error


def _as_double(values: Any) -> Any:
    """Return floats of less precision as float64, and any other values unchanged.

    NumPy would otherwise round a threshold to the column's single precision.
    """
    dtype = getattr(values, "dtype", None)
    is_narrow = dtype is not None and dtype.kind == "f" and dtype.itemsize < 8
    return values.astype(np.float64) if is_narrow else values


def _as_int64_or_float(values: Any) -> Any:
    """Return integer and boolean arrays as int64, and any other values unchanged.

    Arithmetic on narrow or unsigned integers would wrap around.
    """
    dtype = getattr(values, "dtype", None)
    return values.astype(np.int64) if dtype is not None and dtype.kind in "biu" else values


def _exact_integer(node: ast.expr, depth: int) -> int | None:
    """Return the exact value of arithmetic on integer literals, or None for any other node.

    A float64 cannot tell 2**60 + 1 from 2**60. The result is also None if it would be huge.
    """
    match node:
        case ast.Constant(int() as number):
            return number
        case ast.BinOp(left, op, right) if type(op) in _INTEGER_OPERATORS and depth < NESTING.most:
            first, second = _exact_integer(left, depth + 1), _exact_integer(right, depth + 1)
            if first is None or second is None or max(abs(first), abs(second)) > _INTEGER_LIMIT:
                return None
            if isinstance(op, ast.Pow) and not 0 <= second * (first.bit_length() or 1) <= 128:
                return None
            return _INTEGER_OPERATORS[type(op)](first, second)
    return None


def _as_condition(values: Any, text: str) -> np.ndarray:
    """Return values as a boolean array, or raise a UsageError if they are numbers."""
    values = np.asarray(values)
    if values.dtype != bool:
        raise UsageError(f"{text!r} has a number where a condition belongs. Compare it, as in > 0.")
    return values


class _Compiler:
    """A translator of syntax trees into closures, which refuses all but the allowed nodes.

    `quoted` maps placeholders to the names in backticks. `names` collects the names that are used.
    """

    def __init__(self, text: str, quoted: dict[str, str]) -> None:
        self.text, self.quoted = text, quoted
        self.names: dict[str, None] = {}

    def name(self, node: ast.expr) -> str | None:
        """Return the column that a node names, such as `GroupPos[x]`, or None for other nodes."""
        match node:
            case ast.Name(identifier):
                return self.quoted.get(identifier, identifier)
            case ast.Subscript(
                ast.Name(identifier), ast.Constant(int() | str() as part) | ast.Name(part)
            ):
                return f"{self.quoted.get(identifier, identifier)}[{part}]"
        return None

    def compile(self, node: ast.expr, depth: int = 0, *, widen: bool = True) -> Evaluator:
        """Return a function that evaluates a node, given a lookup of names.

        With `widen=False`, a node that is just a name keeps its column's single precision. The
        names that it uses are added to `self.names`. Syntax that is not allowed, or is nested too
        deeply, raises `UsageError`.
        """
        if depth > NESTING.most:
            raise UsageError(f"An expression is at most {NESTING.most} operations deep.")

        def compile_child(child: ast.expr) -> Evaluator:
            """Compile an operand of the node, one level deeper."""
            return self.compile(child, depth + 1)

        if (name := self.name(node)) is not None:
            self.names[name] = None
            return lambda lookup: _as_double(lookup(name)) if widen else lookup(name)
        text = self.text
        if isinstance(node, ast.BinOp) and (integer := _exact_integer(node, depth)) is not None:
            constant = integer if abs(integer) < _INTEGER_LIMIT else float(integer)
            return lambda lookup: constant
        match node:
            case ast.Constant(int() | float() as number):
                return lambda lookup: number
            case ast.UnaryOp(ast.Not(), operand):
                inner = compile_child(operand)
                return lambda lookup: ~_as_condition(inner(lookup), text)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                inner, sign = compile_child(operand), -1 if isinstance(op, ast.USub) else 1
                return lambda lookup: sign * _as_int64_or_float(inner(lookup))
            case ast.BoolOp(op, values):
                parts = list(map(compile_child, values))
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return lambda lookup: reduce(join, (_as_condition(p(lookup), text) for p in parts))
            case ast.BinOp(left, op, right) if type(op) in _EXACT_OPERATORS:
                pair, exact = (
                    (compile_child(left), compile_child(right)),
                    _EXACT_OPERATORS[type(op)],
                )
                return lambda lookup: exact(*(_as_int64_or_float(side(lookup)) for side in pair))
            case ast.BinOp(left, op, right) if type(op) in _FLOAT_OPERATORS:
                pair, rounded = (
                    (compile_child(left), compile_child(right)),
                    _FLOAT_OPERATORS[type(op)],
                )
                return lambda lookup: rounded(*(side(lookup) for side in pair), dtype=np.float64)
            case ast.Call(ast.Name(identifier), [argument], []) if identifier in _FUNCTIONS:
                inner, function = compile_child(argument), _FUNCTIONS[identifier]
                return lambda lookup: function(np.asarray(inner(lookup), np.float64))
            case ast.Compare(
                left, [ast.In() | ast.NotIn() as op], [ast.List(elements) | ast.Tuple(elements)]
            ):
                inner, items = compile_child(left), list(map(compile_child, elements))
                is_in = isinstance(op, ast.In)
                return lambda lookup: _is_among(inner(lookup), [i(lookup) for i in items]) == is_in
            case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
                sides = [self.compile(side, depth + 1, widen=False) for side in (left, *rest)]
                tests = list(map(type, ops))
                return lambda lookup: _compare_chain(tests, [side(lookup) for side in sides])
        hint = " For a power, write **." if "^" in text else ""
        raise UsageError(
            f"{text!r} may contain only fields, parameters, numbers, + - * / ** %, comparisons, "
            f"and, or, not, in, and the functions {listing(_FUNCTIONS)}.{hint}"
        )

    def column_bounds(self, node: ast.expr) -> Iterator[ColumnBound]:
        """Yield the comparisons of single columns that every row must meet to pass a condition."""
        match node:
            case ast.BoolOp(ast.And(), values):
                for value in values:
                    yield from self.column_bounds(value)
            case ast.Compare(left, ops, rest):
                for first, op, second in zip([left, *rest], map(type, ops), rest, strict=False):
                    if op in _MIRRORED:
                        yield from self._column_bound(first, op, second)
                        yield from self._column_bound(second, _MIRRORED[op], first)

    def _column_bound(
        self, column: ast.expr, comparison: type, bound: ast.expr
    ) -> Iterator[ColumnBound]:
        """Yield the bound that one comparison sets, if its side `column` is just a name."""
        if (name := self.name(column)) is not None:
            compiler = _Compiler(self.text, self.quoted)
            yield ColumnBound(
                name, comparison, compiler.compile(bound), frozenset(compiler.names), self.text
            )


def _is_among(values: Any, items: list[Any]) -> np.ndarray:
    """Return whether each value equals one of the items."""
    return reduce(
        operator.or_, (values == item for item in items), np.zeros(np.shape(values), bool)
    )


def _compare_chain(comparisons: list[type], sides: list[Any]) -> Any:
    """Return whether each comparison of a chain such as `a < b <= c` is true, row by row."""
    return reduce(operator.and_, map(_compare, comparisons, sides, sides[1:]))


def _compare(comparison: type, left: Any, right: Any) -> Any:
    """Return `left <comparison> right`, with the result that double precision would give.

    A float32 column is compared with a threshold without converting the column, which is faster.
    """
    if comparison in _ORDERINGS and isinstance(left, float) and not isinstance(right, float):
        return _compare(_MIRRORED[comparison], right, left)
    is_single = isinstance(left, np.ndarray) and left.dtype == np.float32
    if not (comparison in _ORDERINGS and is_single and isinstance(right, float)):
        return _COMPARISONS[comparison](_as_double(left), _as_double(right))
    # No float32 lies between the threshold and the float32 nearest to it, so only values equal to
    # that nearest one need a decision.
    nearest = np.float32(right)
    nearest_passes = _COMPARISONS[comparison](float(nearest), right)
    if comparison in (ast.Gt, ast.GtE):
        return left >= nearest if nearest_passes else left > nearest
    return left <= nearest if nearest_passes else left < nearest
