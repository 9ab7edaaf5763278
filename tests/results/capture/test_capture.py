# ruff: noqa: E501
"""A user's code is copied by value, and its fingerprint changes with everything in the copy."""

import functools
import importlib
import math
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.results.capture.captured import capture
from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.capture.reductions import corrected_reduction, numba_arguments
from tests.helpers.source_and_lake import SourceAndLake

# Each defines f(), which gives the number that replaces VALUE. `helper` holds that number too.
ROUTES = {
    "global": "X = VALUE\ndef f(): return X",
    "helper": "def g(): return VALUE\ndef f(): return g()",
    "default": "def f(x=VALUE): return x",
    "keyword default": "def f(*, x=VALUE): return x",
    "closure": "def make(x): return lambda: x\nf = make(VALUE)",
    "comprehension": "X = VALUE\ndef f(): return [X for _ in 'a'][0]",
    "attribute of a function": "def f(): return f.x\nf.x = VALUE",
    "recursion": "def f(n=2): return g(n)\ndef g(n): return f(n - 1) if n else VALUE",
    "set": "S = {VALUE, -1}\ndef f(): return max(S)",
    "nested data": "D = {'a': [np.array([VALUE])]}\nD['d'] = D\ndef f(): return D['d']['a'][0][0]",
    "DataArray": "D = xr.DataArray([VALUE], {'x': ['a']})\ndef f(): return D.sel(x='a').item()",
    "DataFrame": "D = pd.DataFrame({'x': [VALUE]})\ndef f(): return D.x[0]",
    "pandas query": "X = VALUE\ndef f(): return len(pd.DataFrame({'a': range(9)}).query('a < @X'))",
    "query in a global": "X, CUT = VALUE, 'a < @X'\nf = lambda: len(pd.DataFrame({'a': range(9)}).query(CUT))",
    "pandas eval": "X = VALUE\ndef f(): return pd.eval('X + 0')",
    "distribution": "from scipy.stats import norm\nnp.random.seed()\nd = norm(VALUE)\nf = lambda: d.mean() + norm.mean()",
    "spline": "import scipy.interpolate as i\ns = i.UnivariateSpline(range(9), [VALUE] * 9)\nf = lambda: s(1).round()",
    "k-d tree": "import scipy.spatial\nt = scipy.spatial.cKDTree(np.arange(99)[:, None] + VALUE)\nf = lambda: t.query([0])[0]",
    "partial": "f = functools.partial(float, VALUE)",
    "lru_cache": "@functools.lru_cache\ndef g(): return VALUE\ng()\ndef f(): return g()",
    "wrapped": "@contextlib.contextmanager\ndef g(): yield VALUE\ndef f():\n with g() as x: return x",
    "np.vectorize": "g = np.vectorize(lambda x: VALUE)\ndef f(): return g(0)",
    "module": "import helper\ndef f(): return helper.g()",
    "module by name": "import helper\ndef f(name='X'): return getattr(helper, name)",
    "package": "import package.inner\ndef f(): return package.inner.X",
    "import inside": "def f():\n import helper\n return helper.g()",
    "from inside": "def f():\n from package.inner import X\n return X",
    "relative import": "from package import f",
    "installed submodule": "import scipy.special\ndef f(): return VALUE * scipy.special.gamma(1)",
    "class constant": "class C:\n x = [VALUE]\ndef f(): return C.x[0]",
    "instance": "class C: pass\nc = C()\nc.x = VALUE\ndef f(): return c.x",
    "bound method": "class C:\n def g(self): return VALUE\nf = C().g",
    "super": "class B:\n def g(s): return VALUE\nclass C(B):\n def g(s): return super().g()\nf = C().g",
    "slots": "class C:\n __slots__ = 'x',\nc = C()\nc.x = VALUE\ndef f(): return c.x",
    "property": "class C:\n @property\n def x(self): return VALUE\ndef f(): return C().x",
    "cached_property": "class C:\n @functools.cached_property\n def x(s): return VALUE\nf = lambda: C().x",
    "classmethod": "class C:\n @classmethod\n def g(cls): return VALUE\nf = C.g",
    "dataclass": "@dataclasses.dataclass(frozen=True)\nclass C:\n x: int = VALUE\nf = lambda: C().x",
    "factory": "@dataclasses.dataclass\nclass C:\n x: int = dataclasses.field(default_factory=lambda: VALUE)\nf = lambda: dataclasses.replace(C()).x",
    "NamedTuple": "class C(typing.NamedTuple):\n x: int = VALUE\ndef f(): return C().x",
    "Generic": "class C(typing.Generic[typing.TypeVar('T')]):\n x = VALUE\nf = lambda: C[int]().x",
    "enum": "class C(enum.Enum):\n X = VALUE\n def g(self): return self.value\nf = C.X.g",
    "abstract": "class B(abc.ABC):\n @abc.abstractmethod\n def g(s): ...\nclass C(B):\n def g(s): return VALUE\nf = C().g",
    "array with a unit": "class Q(np.ndarray): pass\nq = np.ones(1).view(Q)\nq.unit = VALUE\nf = lambda: q.unit",
    "Numba": "import numba\nX = VALUE\n@numba.njit\ndef g(): return X\ndef f(): return g()",
    "Numba ufunc": "import numba, helper\n@numba.vectorize\ndef g(x): return x * helper.X\ndef f(): return g(1)",
    "typed Numba": "import numba\n@numba.njit('i8()')\ndef h(): return VALUE\n@numba.guvectorize(['i8[:], i8[:]'], '(n)->()')\ndef g(x, out): out[0] = h()\nf = lambda: g(np.ones(1, int))",
    "statistic": "g = cl.statistic(version=1)(lambda box: VALUE)\nf = lambda: g.definition(None)",
}  # fmt: skip
IMPORTS = """
import abc, contextlib, dataclasses, enum, functools, threading, typing
import numpy as np, pandas as pd, xarray as xr
import camels_lake as cl
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Give a function that imports source text as a new module, and returns its `f`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "package").mkdir()

    def forget():
        for name in ("mine", "helper", "package", "package.inner"):
            sys.modules.pop(name, None)

    def load(source, value):
        files = {
            "mine.py": IMPORTS + source,
            "helper.py": "X = VALUE\ndef g(): return X",
            "package/__init__.py": "def f():\n from .inner import X\n return X",
            "package/inner.py": "X = VALUE",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace("VALUE", str(value)))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("mine").f

    yield load
    forget()


@pytest.mark.parametrize("route", ROUTES)
def test_a_copy_ignores_later_changes_and_its_fingerprint_follows_them(load, route):
    first, again, changed = (capture({"f": load(ROUTES[route], value)}) for value in (3, 3, 7))
    assert first.problem is None
    assert first.fingerprints == again.fingerprints != changed.fingerprints
    on_a_worker = pickle.loads(pickle.dumps(first))
    assert (on_a_worker.values["f"](), changed.values["f"]()) == (3, 7)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("L = threading.Lock()\ndef f():\n with L: return VALUE", "L cannot be copied"),
        ("X = VALUE\ndef f(): return eval('X')", "with eval"),
        ("X = VALUE\ndef f(): return globals()['X']", "with globals"),
        ("import importlib\nf = lambda: importlib.import_module('helper').X", "import_module"),
        ("import sys, helper\nf = lambda: sys.modules['helper'].X", "sys.modules"),
        (
            "class C:\n def __reduce__(s): raise NotImplementedError\nc = C()\nf = lambda: c and VALUE",
            "c cannot be copied: NotImplementedError",
        ),
        (
            "class B:\n def __init_subclass__(c, x): c.x = x\nclass C(B, x=VALUE): pass\nf = lambda: C.x",
            "f cannot be copied",
        ),
        (
            "class A: ...\nclass B(A): x = VALUE\nf = lambda: A.__subclasses__()[0].x",
            "__subclasses__",
        ),
        ("def f():\n try: import absent\n except ImportError: return VALUE", "f imports absent"),
        ("@functools.singledispatch\ndef g(x): return VALUE\nf = lambda: g(0)", "^g cannot be"),
        ("BIG = np.broadcast_to(VALUE, 10**14)\nf = lambda: BIG[0]", "BIG .* fill the memory"),
    ],
)
def test_what_cannot_be_copied_is_named_and_still_runs(load, source, named):
    captured = capture({"f": load(source, 3)})
    assert re.search(named, captured.problem) and captured.values["f"]() == 3


def test_a_module_beside_installed_packages_is_still_user_code(load, tmp_path):
    (tmp_path / "package-1.dist-info").mkdir()
    (tmp_path / "package-1.dist-info/RECORD").write_text("package/__init__.py,,\n")
    for route, is_copied in (("module", True), ("package", False)):
        first, second = (capture({"f": load(ROUTES[route], n)}).fingerprints for n in (3, 7))
        assert (first != second) == is_copied


def test_all_else_is_copied_beside_an_object_that_is_shared():
    event, settings = threading.Event(), {"x": 1}
    captured = capture({"f": lambda: (event, settings["x"])})
    settings["x"] = 2
    assert captured.values["f"]() == (event, 1)


def test_copying_leaves_a_class_unchanged_and_an_exception_catchable(load):
    source = "X = 1\nclass E(Exception): pass\nclass C:\n def g(s): return X\ndef f(): raise E(C)"
    copied, mine = capture({"f": load(source, 0)}).values["f"], sys.modules["mine"]
    with pytest.raises(mine.E):
        copied()
    mine.X = 2
    assert mine.C().g() == 2


def test_an_edit_that_was_not_reloaded_does_not_count(load, tmp_path):
    edited = capture({"f": load("def f(): return VALUE", 70)}).fingerprints
    running = load("def f(): return VALUE + 0", 41)
    (tmp_path / "mine.py").write_text(IMPORTS + "def f(): return 70")
    assert capture({"f": running}).fingerprints != edited


def test_numba_still_has_the_private_interfaces_that_copying_uses():
    import numba

    def one():
        return 1

    assert numba_arguments(numba.njit(one))[:2] == (one, [])
    typed = numba.njit("i8()")(one)
    assert numba_arguments(typed)[1] == typed.nopython_signatures != []
    _, [ufunc_state] = numba.vectorize(lambda x: x).__reduce__()
    expected = type(ufunc_state), (ufunc_state.ctor, ufunc_state.states)
    assert corrected_reduction(ufunc_state) == expected


def test_a_jitted_helper_is_compiled_once_for_all_queries(load):
    copies = [capture({"f": load(ROUTES["Numba"], 3)}).values["f"] for _ in range(2)]
    assert copies[0].__globals__["g"] is copies[1].__globals__["g"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 1.0),
        (1, True),
        ([1], (1,)),
        ([[1], 2], [1, [2]]),
        (np.zeros(2000), np.eye(1, 2000, 1000)[0]),
        (np.zeros(2, "f4"), np.zeros(2, "i4")),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
        (xr.DataArray(1, attrs={"units": "Mpc"}), xr.DataArray(1, attrs={"units": "kpc"})),
        (np.sin, math.sin),
        (Path("a"), "a"),
        (functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
        (cl.stats.maps, cl.stats.maps.with_version(2)),
    ],
)
def test_different_values_have_different_fingerprints(one, other):
    assert Fingerprinter().of(one) == Fingerprinter().of(one) != Fingerprinter().of(other)


def test_the_version_of_a_built_in_that_a_function_calls_counts(load, monkeypatch):
    function = load("def f(box): return cl.stats.igm_temperature(box).T0", 0)
    before = capture({"f": function}).fingerprints
    monkeypatch.setattr(cl.stats.igm_temperature, "version", 2)
    assert capture({"f": function}).fingerprints != before


PINNED = """
@dataclasses.dataclass(frozen=True)
class Cut:
    low: float = 1e5
    def keeps(self, values: np.ndarray) -> np.ndarray:
        return values > self.low
class Pair(typing.NamedTuple):
    first: str = "a"
NAMES, EDGES = {"gas", "dm"}, np.arange(3.0)
def f(box, cut=Cut(), *, pair=Pair()):
    "A docstring."
    return {f"{name}!": cut.keeps(EDGES).sum() for name in sorted(NAMES)}
"""


def test_fingerprints_never_change_between_releases_or_pythons(load):
    values = {"f": load(PINNED, 0), "options": {"a": [1, 2.5, None], "b": (np.float32(2), "é")}}
    assert capture(values).fingerprints == {
        "f": "02cea35f2b976ba946d5a5b12243ae5c",
        "options": "71dca00c525498480bd4cbd96a82fe79",
    }


WARMTH = """
import dataclasses, numba, numpy as np, camels_lake as cl

SPECIES = {"gas", "dm", "stars", "bh"}

@numba.njit
def largest(values):
    return values.max()

@dataclasses.dataclass
class Scale:
    factor: float = 2.0
    def of(self, value):
        return self.factor * value

@cl.statistic(version=1, template=lambda box: 0.0)
def warmth(box):
    print("computed")
    masses = box.particles("gas", "Masses").Masses.values
    return Scale().of(largest(masses)) + sum(map(box.count, SPECIES))
"""


@pytest.mark.slow
def test_a_statistic_is_a_hit_in_a_new_process_after_its_file_moved_and_gained_comments(tmp_path):
    site = SourceAndLake(tmp_path)
    site.write()
    site.ingest()

    def run(folder, name, source, seed):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(source)
        code = f"from {name} import *; print(cl.open_lake({str(site.lake)!r}).apply(warmth).values)"
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=tmp_path / folder, env=environment, text=True)

    first = run("first", "warmth", WARMTH, 1)
    commented = "# A comment.\n\n" + WARMTH.replace("    masses =", "    # Another.\n    masses =")
    assert first == "computed\n" + run("elsewhere", "renamed", commented, 2)
