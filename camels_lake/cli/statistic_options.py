"""The options of a built-in statistic as command-line options, from its signature and docstring."""

import inspect
import re
import textwrap
import typing
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from camels_lake.cli.catalog import split_fields

if TYPE_CHECKING:
    from camels_lake.results import Statistic

# Put before an option of a statistic whose name, such as `z`, also selects boxes.
OWN_PREFIX = "stat_"
_DESCRIPTION = re.compile(r"^(\w+(?:, \w+)*)\n((?: .*\n|\n(?= ))+)", re.MULTILINE)


def options_of(statistic: "Statistic", taken: Collection[str]) -> list[click.Option]:
    """Return a command-line option for each of a statistic's options that can be typed.

    A name among those `taken` by the command gets `OWN_PREFIX`.
    """
    hints, descriptions = typing.get_type_hints(statistic.definition), _descriptions(statistic)
    options = []
    for parameter in list(inspect.signature(statistic).parameters.values())[1:]:
        name = OWN_PREFIX + parameter.name if parameter.name in taken else parameter.name
        flag, types = "--" + name.replace("_", "-"), _alternatives(hints[parameter.name])
        settings: dict[str, Any] = {"help": descriptions.get(parameter.name, "")}
        if parameter.default is parameter.empty:
            settings["required"] = True
        elif parameter.default is not None:
            settings["help"] += f" Default: {_as_typed(parameter.default)}."
        if bool in types:
            options.append(click.Option([f"{flag}/--no-{flag[2:]}", name], **settings))
        elif forms := _Forms(types):
            convert = partial(_convert, forms)
            settings |= {"multiple": True, "callback": convert, "metavar": forms.metavar}
            options.append(click.Option([flag, name], **settings))
    return options


def _alternatives(hint: Any) -> list[Any]:
    """Return the types that an annotation allows."""
    if get_origin(hint) in (UnionType, typing.Union):
        return [each for part in get_args(hint) for each in _alternatives(part)]
    return [hint]


def _descriptions(statistic: "Statistic") -> dict[str, str]:
    """Return the text that a statistic's docstring has for each parameter, without markup."""
    section = (inspect.getdoc(statistic) or "").partition("Parameters\n----------\n")[2]
    entries = _DESCRIPTION.findall(section.partition("\nReturns\n")[0].replace("`", ""))
    return {
        name: textwrap.dedent(text).strip() for names, text in entries for name in names.split(", ")
    }


def _as_typed(value: Any) -> str:
    """Return a default value as it would be typed."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ",".join(map(_as_typed, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


class _Forms:
    """The forms in which an option of some types can be typed. It is false if there is none."""

    def __init__(self, types: list[Any]) -> None:
        items = {get_args(t)[0] for t in types if get_origin(t) in (Sequence, tuple)}
        self.none, self.number = NoneType in types, int in types or float in types
        self.numbers = int in items or float in items
        self.words = [word for t in types if get_origin(t) is Literal for word in get_args(t)]
        self.text, self.names = str in types or bool(self.words), str in items

    def __bool__(self) -> bool:
        return self.number or self.numbers or self.text or self.names

    @property
    def metavar(self) -> str:
        """The forms, as the help shows them."""
        text = "|".join(map(str, self.words)) or "TEXT"
        forms = {text: self.text and not self.names, "NAMES": self.names}
        forms |= {"NUMBER": self.number, "A,B,...": self.numbers}
        return "|".join(form for form, is_allowed in forms.items() if is_allowed)


def _convert(forms: _Forms, _: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Return the value of an option that was typed as `texts`, if it was typed at all.

    Repeats of a list are joined. Text that has none of the `forms` raises Click's BadParameter.
    """
    if not texts:
        return None
    if len(texts) > 1 and not (forms.numbers or forms.names):
        raise click.BadParameter("Give it only once.")
    text = ",".join(texts).strip()
    if forms.none and text == "None":
        return None
    with suppress(ValueError):
        if forms.number and "," not in text:
            return _number(text)
        if forms.numbers:
            return [_number(item) for item in text.removesuffix(",").split(",")]
    if forms.names:
        names = split_fields(text)
        return names[0] if forms.text and len(names) == 1 and not text.endswith(",") else names
    if forms.text:
        return text
    raise click.BadParameter(f"{text[:200]!r} is not {forms.metavar.replace('|', ' or ')}.")


def _number(text: str) -> int | float:
    """Return the whole or real number that a text spells, or raise a ValueError."""
    with suppress(ValueError):
        return int(text)
    return float(text)
