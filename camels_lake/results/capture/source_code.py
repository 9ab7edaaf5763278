"""A fingerprint of a function's code that ignores comments, layout and the version of Python."""

import ast
import functools
import importlib.util
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

from camels_lake.store.records import fingerprint

_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def code_fingerprint(code: CodeType) -> str:
    """Return the fingerprint of a function's source or, if that is not available, of its bytecode.

    A file may have been edited since it was imported, so its source is used only if it compiles to
    this very code.
    """
    return _cached_fingerprint(code, code.co_filename)


@functools.lru_cache(4096)
def _cached_fingerprint(code: CodeType, filename: str) -> str:
    """Compute `code_fingerprint`, remembering the answer for each code object and file."""
    linecache.checkcache(filename)
    compiled = _bytecode_fingerprint(code)
    definition = _functions_by_bytecode("".join(linecache.getlines(filename))).get(compiled)
    return _source_fingerprint(definition) if definition else compiled


def _bytecode_fingerprint(code: CodeType) -> str:
    """Return a fingerprint of bytecode that ignores the file's name and the line numbers."""

    def described(constant: object) -> object:
        """Return one constant of the code as plain data that is the same in every process."""
        if isinstance(constant, CodeType):
            return [constant.co_name, _bytecode_fingerprint(constant)]
        if isinstance(constant, frozenset):  # its order changes from one process to the next
            return sorted(map(ascii, constant))
        return ascii(constant)

    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    instructions = importlib.util.MAGIC_NUMBER, code.co_code, code.co_exceptiontable
    return fingerprint([arguments, names, instructions, list(map(described, code.co_consts))])


@functools.lru_cache(32)
def _functions_by_bytecode(text: str) -> dict[str, _FunctionNode]:
    """Return the syntax tree of each function in a source text, by its bytecode's fingerprint.

    The dict is empty if the text does not compile. Functions that share a name and a first line,
    such as two lambdas, are left out.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # they were shown when it was first run
            tree = ast.parse(text)
            # A notebook compiles each statement by itself, which can give other bytecode.
            modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
            compiled = [
                compile(module_node, "", "exec", dont_inherit=True) for module_node in modules
            ]
    except (SyntaxError, ValueError):
        return {}
    by_start = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, _FunctionNode):
            first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            by_start[getattr(node, "name", "<lambda>"), first_line].append(node)
    return {
        _bytecode_fingerprint(code): nodes[0]
        for module in compiled
        for code in _nested_code(module)
        if len(nodes := by_start[code.co_name, code.co_firstlineno]) == 1
    }


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of every function and class that is defined within `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _source_fingerprint(node: _FunctionNode) -> str:
    """Return the fingerprint of a function's syntax tree, without its annotations and docstring.

    Defaults and decorators are left out too, because they are fingerprinted by their values.
    """
    spec = node.args
    groups = spec.posonlyargs, spec.args, [spec.vararg], spec.kwonlyargs, [spec.kwarg]
    arguments = [[argument.arg for argument in group if argument] for group in groups]
    body: object = node.body
    if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
        body = node.body[1:]
    return fingerprint([type(node).__name__, arguments, _syntax_as_lists(body)])


def _syntax_as_lists(node: object) -> object:
    """Return a syntax tree as lists and dicts, without empty fields, which newer Pythons add."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {
            name: _syntax_as_lists(v) for name, v in ast.iter_fields(node) if v not in (None, [])
        }
        return [type(node).__name__, fields]
    return list(map(_syntax_as_lists, node)) if isinstance(node, list) else node
