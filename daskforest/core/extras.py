"""Importing modules that depend on an *extra*, an optional group of dependencies such as `daskforest[report]`."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from daskforest.core.errors import ParameterError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise ParameterError with a message that `purpose` needs `extra` installed."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ParameterError(f"{purpose} needs daskforest[{extra}] installed ({error})") from error


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise as `import_extra` does if `module` is not installed. An installed module is not imported."""
    if find_spec(module) is None:
        import_extra(module, extra, purpose)
