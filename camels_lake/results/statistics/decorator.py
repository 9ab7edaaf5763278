"""`cl.statistic`, the decorator that declares a function of one box as a statistic."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

import xarray as xr

from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.results.statistics.statistic import (
    Definition,
    Statistic,
    Version,
    check_definition,
    checked_needs,
    checked_version,
)


@overload
def statistic(definition: Definition, /, **declarations: Any) -> Statistic: ...


@overload
def statistic(**declarations: Any) -> Callable[[Definition], Statistic]: ...


@refusing_unknown_options  # type: ignore[misc]
def statistic(
    definition: Definition | None = None,
    /,
    *,
    id: str | None = None,
    version: Version | None = None,
    needs: str | Iterable[str] | Callable[..., Iterable[str]] = (),
    separable: str | None = None,
    brief: bool = False,
    on_gpu: bool = False,
    added_options: Mapping[str, Any] | None = None,
    template: Callable[..., Any] | None = None,
    memory: Callable[..., int] | None = None,
    inputs: Callable[..., int] | None = None,
    settle: Callable[..., dict[str, Any]] | None = None,
    labels: Callable[..., dict[str, xr.DataArray]] | None = None,
) -> Any:
    """Declare a function of one box as a statistic, so that `Lake.apply` need not guess about it.

    Reads no data. The definition is either a function `f(box, **options)`, or a dataclass whose
    fields are the options and whose method `compute(box)` returns the result.

    `template`, `memory`, `inputs`, `settle` and `labels`, and `needs` if it is callable, are
    functions that also receive all the statistic's options as keywords. A dataclass can define
    them as methods instead.

    Parameters
    ----------
    definition
        The function or dataclass. Leave it out to get a decorator.
    id
        The name under which results are stored and labelled. By default, the definition's name.
    version
        A number or name that turns caching on. Change it when a file or an installed package that
        the statistic uses changes. By default, results are not cached.
    needs
        The products, such as "snapshot", without which a box is a gap, or a function that returns
        them. If all belong to a whole run, as trees do, the statistic is computed once for each
        run. By default, `Lake.apply` finds them out.
    separable
        The name of the option that lists the result's variables, which are then cached one by
        one. By default, the result is cached whole.
    brief
        Whether a box takes only about a millisecond, so that one task should compute many. Such a
        statistic is fastest if it returns plain NumPy arrays, or a dict of them, for its template
        to label, and if its dataclass has a method `compute_many(boxes)` that returns a list.
        If some options make it slow, a method `is_brief()` may return False for them.
    on_gpu
        Whether the statistic has the option `device`, which reaches it as "cpu" or "gpu". It must
        return an xarray object, which gains a coordinate `device`. Both devices share its cached
        results.
    added_options
        The options that were added after results were stored, each with the value that gives the
        earlier behaviour. At that value, an option is left out of the cache key.
    template
        A function of a box that returns an example of the result, without reading particles. A
        coordinate that is NaN or empty in it may differ between boxes. By default, one box is
        computed to find the result's shape.
    memory
        A function of a box that returns the most bytes that the statistic holds at once. By
        default, 32 bytes are reserved for each particle.
    inputs
        A function of a box that opens the fields that the statistic will read, and returns the
        bytes of intermediate results that it will cache. With this and a template, `Lake.estimate`
        need not compute a box.
    settle
        A function that resolves the options that depend on the selected boxes. It takes an object
        whose `has(product)` says whether any of them has a product. It returns a dict of the
        options to change, or raises if the options do not suit those boxes.
    labels
        A function of the sequence of boxes that returns a dict of DataArrays, whose first axis runs
        over the boxes. They become coordinates that are known without computing any box.

    Returns
    -------
    Statistic
        The statistic, or a decorator that makes one. Call it as `f(box, **options)` to compute
        one box at once, or give it to `Lake.apply`.

    Examples
    --------
    >>> @cl.statistic(version=1, needs="snapshot", template=lambda box, species: 0)
    ... def particle_count(box: cl.Box, species: str = "gas") -> int:
    ...     return box.count(species)
    >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> today.apply(particle_count, species="dm").values.tolist()
    [110592, 110592, 110592]
    """
    declared = {"template": template, "memory": memory, "inputs": inputs, "settle": settle}
    declared |= {"labels": labels, "needs": needs if callable(needs) else None}
    hooks = {name: function for name, function in declared.items() if function is not None}
    products = () if callable(needs) else checked_needs(needs)
    if not (id is None or (isinstance(id, str) and id)):
        raise UsageError(f"id is the name of a statistic, not {id!r}.")

    def declare(definition: Definition) -> Statistic:
        """Return the `Statistic` of a function or dataclass, with the declarations given above."""
        check_definition(definition)
        named = definition.func if isinstance(definition, functools.partial) else definition
        return Statistic(
            definition,
            id=id or getattr(named, "__name__", type(named).__name__).strip("<>"),
            version=checked_version(version),
            needs=products,
            separable=separable,
            brief=brief,
            on_gpu=on_gpu,
            added_options=added_options or {},
            hooks=hooks,
        )

    return declare if definition is None else declare(definition)
