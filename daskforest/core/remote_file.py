"""File objects for URLs. They wrap the files of an fsspec driver, and are opened through `core.filesystem`."""

import io
from contextlib import suppress
from typing import Any, Self

from upath import UPath

from daskforest.core.errors import ResourceError
from daskforest.core.paths import translate_io_errors


class RemoteFile:
    """A proxy for a driver's file, whose methods raise errors that name the URL. `options` are passed to `fs.open`."""

    def __init__(self, path: UPath, mode: str, **options: Any) -> None:
        self._path = path
        with translate_io_errors(path):
            self._file = path.fs.open(path.path, mode, **options)
        if mode == "rb" and isinstance(self._file, io.BytesIO):
            # memory:// returns the same object, with one file position, to every thread.
            self._file = io.BytesIO(self._file.getvalue())

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._file, name)
        # The errors of `seek` are unchanged, because zipfile uses them to detect a stream that is not seekable.
        if callable(attribute) and name != "seek":
            return translate_io_errors(self._path)(attribute)
        return attribute

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.close()


class RemoteOutputFile(RemoteFile):
    """A file for writing that only `finish_upload` completes.

    `close` does nothing, because Arrow's streams close their file even after an error, which would commit it.
    """

    def __init__(self, path: UPath, **options: Any) -> None:
        super().__init__(path, "wb", **options)

    def close(self) -> None:
        """Do nothing."""

    def finish_upload(self) -> None:
        """Upload the remaining buffer and close the file."""
        with translate_io_errors(self._path):
            self._file.close()

    def abort_upload(self) -> None:
        """Discard a file that was opened with `autocommit=False`."""
        with suppress(OSError, ResourceError):  # an outage must not hide the original error
            self.discard()
        self._file.closed = True  # otherwise fsspec's finalizer would upload the buffer
