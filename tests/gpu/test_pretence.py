"""The pretend card offers nothing that the real library lacks."""

import inspect
import types

import cupy
import cupyx
from pretend_card import OnCard, Stream, pretend_cupy, pretend_cupyx


def names_in(pretend, real):
    for name, value in vars(pretend).items():
        yield name, hasattr(real, name)
        if isinstance(value, types.SimpleNamespace):
            yield from names_in(value, getattr(real, name))


def test_every_name_that_the_host_code_can_use_is_cupys():
    found = [*names_in(pretend_cupy(None), cupy), *names_in(pretend_cupyx, cupyx)]
    streams = (name for name, _ in inspect.getmembers(Stream, inspect.isfunction))
    found += [(name, hasattr(cupy.cuda.Stream, name)) for name in streams if name[0] != "_"]
    found += [
        (name, hasattr(cupy.ndarray, name)) for name in vars(OnCard) if name in ("get", "set")
    ]
    found += [
        (name, hasattr(cupy.cuda.MemoryPool, name)) for name in ("free_bytes", "free_all_blocks")
    ]
    assert len(found) > 20
    assert [name for name, exists in found if not exists] == []
