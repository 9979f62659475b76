"""Validate and open a user's output path, so that writing cannot damage an input, a store, a model or a device.

In these functions, `option` is the name of the path's parameter or command-line option, for error messages.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from daskforest.core.errors import ParameterError, ResourceError
from daskforest.core.filesystem import open_atomic_write
from daskforest.core.paths import Location, LocationLike, is_local, resolve_location, translate_io_errors
from daskforest.store.container import read_content_type


def check_destination(output: LocationLike, inputs: Collection[Location], option: str) -> None:
    """Reject a path that is inside a store or model, is one of `inputs`, is a directory or has no parent directory."""
    path = resolve_location(output)
    for directory in path.parents:
        with suppress(ResourceError):  # credentials can be restricted to a prefix, so a parent can be unreadable
            content_type = read_content_type(directory)
            if content_type:
                raise ParameterError(f"{option} {output} is inside the daskforest {content_type} {directory}")
    if path in map(resolve_location, inputs):
        raise ParameterError(f"{option} {output} is also an input, and would be overwritten")
    with translate_io_errors(path):
        if path.is_dir() or (is_local(path) and not path.parent.is_dir()):
            raise ParameterError(f"{option} {output} must be a file in an existing directory")


def check_extension(output: LocationLike, extensions: Collection[str], format_description: str, option: str) -> None:
    """Reject a file name whose extension is not in `extensions`. A name without one, such as /dev/stdout, is valid."""
    path = resolve_location(output, follow_symlinks=False)
    if path.suffix and not path.name.lower().endswith(tuple(extensions)):
        raise ParameterError(f"{option} {output} has an unsupported extension; use {format_description}")


def open_output_file(output: LocationLike) -> AbstractContextManager[BinaryIO]:
    """Open `output` for binary writing. A file is replaced atomically; a pipe or a device is written directly."""
    path = resolve_location(output, follow_symlinks=False)
    if isinstance(path, Path) and path.exists() and not path.is_file():
        return path.open("wb")
    return open_atomic_write(resolve_location(output))
