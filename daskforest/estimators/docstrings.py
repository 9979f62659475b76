"""Assembles numpydoc docstrings at import time, so that the text of a shared parameter is written once.

An *entry* describes one parameter or attribute: a line `name : type`, followed by an indented description. The shared
entries are in `docstring_entries.py`. Default values are read from the signature, and never written in an entry.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeVar

DocumentedT = TypeVar("DocumentedT", bound=Callable[..., object])

_SECTION_HEADER = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+) : (.+)\n((?: {4}.*\n?)+)", re.MULTILINE)


class DocstringEntry(NamedTuple):
    type_name: str
    description: str  # lines that are indented by four spaces


Entries = Mapping[str, DocstringEntry]

_NO_ENTRIES: Entries = MappingProxyType({})


def parse_entries(text: str) -> dict[str, DocstringEntry]:
    """Return the entries of `text` by name. The `name : type` lines must not be indented."""
    return {name: DocstringEntry(type_name, lines.rstrip()) for name, type_name, lines in _ENTRY.findall(text)}


def complete_docstring(
    parameters: Entries = _NO_ENTRIES, attributes: Entries = _NO_ENTRIES
) -> Callable[[DocumentedT], DocumentedT]:
    """Return a decorator that builds the Parameters and Attributes sections of a class or function.

    Parameters gets one entry for each parameter of the signature, in order. An entry in the docstring itself takes
    precedence over one in `parameters`, and a parameter with neither raises KeyError. Attributes gets all of
    `attributes`, and then those in the docstring. The decorator only sets `__doc__`, so calls have no overhead.
    """

    def decorate(target: DocumentedT) -> DocumentedT:
        if target.__doc__ is None:  # python -OO removes docstrings
            return target
        summary, *titles_and_bodies = _SECTION_HEADER.split(inspect.cleandoc(target.__doc__))
        sections = dict(zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True))
        parameter_entries = {**parameters, **parse_entries(sections.pop("Parameters", ""))}
        attribute_entries = {**attributes, **parse_entries(sections.pop("Attributes", ""))}
        sections = {
            "Parameters": _format_parameters(inspect.signature(target), parameter_entries),
            "Attributes": "\n".join(_format_entry(name, *entry) for name, entry in attribute_entries.items()),
            **sections,
        }
        blocks = [f"{title}\n{'-' * len(title)}\n{body.rstrip()}" for title, body in sections.items() if body]
        target.__doc__ = "\n\n".join([summary.rstrip(), *blocks]) + "\n"
        return target

    return decorate


def _format_parameters(signature: inspect.Signature, entries: Entries) -> str:
    formatted_entries = []
    for name, parameter in signature.parameters.items():
        if name == "self":
            continue
        type_name, description = entries[name]
        if parameter.default is not parameter.empty:
            type_name += f", default={parameter.default!r}"
        formatted_entries.append(_format_entry(name, type_name, description))
    return "\n".join(formatted_entries)


def _format_entry(name: str, type_name: str, description: str) -> str:
    return f"{name} : {type_name}\n{description}"
