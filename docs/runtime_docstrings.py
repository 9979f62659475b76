"""A Griffe extension for the API reference: the estimators assemble their docstrings at import time."""

from pkgutil import resolve_name

import griffe


class RuntimeDocstrings(griffe.Extension):
    """Replaces the docstrings that were read from the source of `daskforest.estimators` with the imported ones."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        is_callable = obj.is_class or obj.is_function
        if is_callable and obj.docstring is not None and obj.path.startswith("daskforest.estimators."):
            obj.docstring = griffe.Docstring(
                resolve_name(obj.path).__doc__,
                parent=obj,
                parser=obj.docstring.parser,
                parser_options=obj.docstring.parser_options,
            )
