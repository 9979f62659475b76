"""Reading, writing, listing and removing files, with one interface for local paths and fsspec URLs.

Every function takes a `Location` (see `core.paths`). A *driver* is the fsspec implementation of a URL's protocol.
Writes are atomic: a reader never sees a partially written file.
"""

import glob
import math
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, BinaryIO, TypeVar, cast

import numpy as np
import pyarrow as pa
from upath import UPath
from upath.implementations.cloud import CloudPath

from daskforest.core.dtypes import Array
from daskforest.core.errors import ResourceError, StoreError
from daskforest.core.paths import Location, format_location, is_local, translate_io_errors
from daskforest.core.remote_file import RemoteFile, RemoteOutputFile

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
HTTP_PROTOCOLS = ("http", "https")

# The buffer size of a remote file. The drivers' defaults are several times larger, and S3's minimum is 5 MiB.
TRANSFER_BUFFER_BYTES = 2**23

_LOCAL_WRITE_BUFFER_BYTES = 2**21  # the page cache accepts large writes twice as fast
_ARROW_RELEASE_TIMEOUT_SECONDS = 30
_MAX_CONCURRENT_REQUESTS = 16
_MAX_CACHED_DOWNLOADS = 128
_DOWNLOAD_LOCK = threading.Lock()

# The drivers that honor `autocommit=False`. Others, such as adlfs, commit whatever was written when the file closes.
_DEFERRED_COMMIT_PROTOCOLS = ("s3", "s3a", "gs", "gcs")

# Keys of `fs.info` that change when a file is only read: in SFTP and SMB, WebHDFS, and Azure.
_ACCESS_TIME_KEYS = ("time", "accessTime", "last_accessed_on")

AnyLocation = TypeVar("AnyLocation", bound=Location)
Result = TypeVar("Result")
BytesLike = bytes | bytearray | memoryview | Array


def open_input(path: Location, readahead_bytes: int = TRANSFER_BUFFER_BYTES) -> BinaryIO:
    """Open a seekable binary file for reading.

    For a URL, each request fetches `readahead_bytes` beyond the requested range. A file on an HTTP server that does
    not support range requests is downloaded first.
    """
    if isinstance(path, Path):
        return pa.OSFile(str(path))
    if path.protocol in HTTP_PROTOCOLS:
        signature = get_file_signature(path)
        with _DOWNLOAD_LOCK:
            local_copy = _download_unless_seekable(path, signature)
            if local_copy is not None:
                return pa.OSFile(local_copy.name)
    if readahead_bytes:
        file = RemoteFile(path, "rb", block_size=readahead_bytes, cache_type="readahead")
    else:
        file = RemoteFile(path, "rb", block_size=TRANSFER_BUFFER_BYTES, cache_type="none")
    return cast(BinaryIO, file)


@lru_cache(_MAX_CACHED_DOWNLOADS)
def _download_unless_seekable(path: UPath, signature: str) -> IO[bytes] | None:
    """Return a temporary copy of the file if its HTTP server ignores `Range`. `signature` is only a cache key."""
    with translate_io_errors(path), suppress(ValueError), path.fs.open(path.path, cache_type="none") as file:
        file.seek(1)  # raises ValueError if the size is unknown
        file.read(1)  # raises ValueError if the response is the whole file
        return None
    local_copy = tempfile.NamedTemporaryFile(prefix="daskforest-download-")  # noqa: SIM115 (closed on cache eviction)
    download_file(path, Path(local_copy.name))
    return local_copy


def download_file(source: UPath, target: Path) -> None:
    """Copy a remote file to a local path, creating the parent directories."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with translate_io_errors(source):
        source.fs.get_file(source.path, str(target))


def map_paths(function: Callable[[AnyLocation], Result], paths: Sequence[AnyLocation]) -> list[Result]:
    """Apply `function` to each path. The calls are concurrent if any path is a URL, to hide the request latency."""
    if all(map(is_local, paths)):
        return list(map(function, paths))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        return list(executor.map(function, paths))


def open_decompressed(path: Location, readahead_bytes: int = TRANSFER_BUFFER_BYTES) -> pa.NativeFile:
    """Open an Arrow input stream, which decompresses the file if its suffix is in COMPRESSION_BY_SUFFIX."""
    return _create_input_stream(open_input(path, readahead_bytes), path)


def _create_input_stream(file: BinaryIO, path: Location) -> pa.NativeFile:
    return pa.input_stream(file, COMPRESSION_BY_SUFFIX.get(path.suffix.lower()))


def read_with_arrow(
    path: Location, open_reader: Callable[..., Iterable[Result]], *options: object
) -> Generator[Result, None, None]:
    """Yield the items of `open_reader(stream, *options)`, where `stream` is the decompressed file.

    The generator finishes only when Arrow has released the file. Arrow reads ahead on background threads, and a thread
    that still uses a Python file when the interpreter exits aborts the process.
    """
    file_holder = [open_input(path)]  # emptied below, so that only Arrow has a reference to the file
    file_released = threading.Event()
    weakref.finalize(file_holder[0], file_released.set)
    try:
        yield from open_reader(_create_input_stream(file_holder.pop(), path), *options)
    finally:
        file_released.wait(_ARROW_RELEASE_TIMEOUT_SECONDS)


def path_exists(path: Location) -> bool:
    """Return whether a file or a directory exists at `path`."""
    with translate_io_errors(path):
        return path.exists()


def get_file_type(path: Location) -> str | None:
    """Return "file", "directory", or None if `path` does not exist.

    Unlike `UPath.is_dir`, this sends no listing request for a file on an object store.
    """
    if isinstance(path, Path) or path.protocol in HTTP_PROTOCOLS:
        with translate_io_errors(path):
            if not path.exists():
                return None
            return "directory" if path.is_dir() else "file"
    try:
        with translate_io_errors(path):
            return "directory" if path.fs.info(path.path)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_file(path: Location) -> bytes:
    """Return the whole content of a file."""
    if isinstance(path, Path):
        return path.read_bytes()
    with translate_io_errors(path):
        return bytes(path.fs.cat_file(path.path))  # one request; opening and reading the file would make two


def read_byte_array(path: Location) -> Array:
    """Return the content of a file as a writable uint8 array. Numba would compile again for a read-only array."""
    if isinstance(path, Path):
        return np.fromfile(path, np.uint8)
    return np.frombuffer(read_file(path), np.uint8).copy()


def read_byte_ranges(directory: Location, ranges: Sequence[tuple[str, int, int]]) -> Array:
    """Read each (file name, start, stop) range of files in `directory`, and concatenate them in a uint8 array.

    Raise StoreError if a file ends before the end of its range.
    """
    content = np.empty(sum(stop - start for _, start, stop in ranges), np.uint8)
    responses = [] if isinstance(directory, Path) else _fetch_byte_ranges(directory, ranges)
    responses.reverse()  # each is popped, and so freed, as soon as it is copied
    offset = 0
    for name, start, stop in ranges:
        n_expected_bytes = stop - start
        if isinstance(directory, Path):
            with (directory / name).open("rb", buffering=0) as file:
                file.seek(start)
                n_read_bytes = file.readinto(content.data[offset : offset + n_expected_bytes])
        else:
            response = responses.pop()
            if isinstance(response, Exception):
                with translate_io_errors(directory / name):
                    raise response
            n_read_bytes = len(response)
            content.data[offset : offset + n_read_bytes] = response
        if n_read_bytes != n_expected_bytes:
            raise StoreError(
                f"the scratch file {directory / name} is truncated: "
                f"read {n_read_bytes} bytes at offset {start}, expected {n_expected_bytes}"
            )
        offset += n_expected_bytes
    return content


def _fetch_byte_ranges(directory: UPath, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | Exception]:
    """Request all ranges concurrently, to hide the latency. A failed request is returned as its exception."""
    if not ranges:
        return []
    paths = [f"{directory.path}/{name}" for name, _, _ in ranges]
    starts = [start for _, start, _ in ranges]
    stops = [stop for _, _, stop in ranges]
    with translate_io_errors(directory):
        return list(directory.fs.cat_ranges(paths, starts, stops))


def open_atomic_write(path: Location, durable: bool = False) -> AbstractContextManager[BinaryIO]:
    """Open a binary file that replaces `path` when the `with` block ends, and is discarded if the block raises.

    If `durable`, a local file is flushed to the disk before it replaces `path`.
    """
    suffix = f"{uuid.uuid4().hex[:8]}.partial"
    if isinstance(path, Path):
        return _write_local_then_rename(path, path.with_name(f".{path.name}.{suffix}"), durable)
    if path.protocol in _DEFERRED_COMMIT_PROTOCOLS:
        return _upload_then_commit(path)
    # The temporary name omits `path.name`, because `fs.mv` would expand any wildcards in it.
    return _upload_then_rename(path, path.with_name(f".{suffix}"))


@contextmanager
def _write_local_then_rename(path: Path, temporary_path: Path, durable: bool) -> Iterator[BinaryIO]:
    try:
        with temporary_path.open("wb", _LOCAL_WRITE_BUFFER_BYTES) as file:
            yield file
        if durable:
            fsync_paths(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        # Report the user's path in place of the temporary one. The error for a full disk has no file name.
        if error.filename in (None, str(temporary_path)) and error.errno:
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _upload_then_commit(path: UPath) -> Iterator[BinaryIO]:
    file = RemoteOutputFile(path, block_size=TRANSFER_BUFFER_BYTES, autocommit=False)
    try:
        yield cast(BinaryIO, file)
        file.finish_upload()
        file.commit()
    except BaseException:
        file.abort_upload()
        raise


@contextmanager
def _upload_then_rename(path: UPath, temporary_path: UPath) -> Iterator[BinaryIO]:
    file = RemoteOutputFile(temporary_path, block_size=TRANSFER_BUFFER_BYTES)
    try:
        yield cast(BinaryIO, file)
        file.finish_upload()
        _replace_remote_file(temporary_path, path)
    except BaseException:
        with suppress(OSError, ResourceError):  # an outage must not hide the original error
            file.finish_upload()  # otherwise fsspec's finalizer would create the file again after its removal
        remove_path(temporary_path)
        raise


def get_backup_path(path: UPath) -> UPath:
    """Return where a remote file is kept while it is replaced, if the file system's rename does not overwrite."""
    return path.with_name(f".{path.name}.backup")


def _replace_remote_file(source: UPath, target: UPath) -> None:
    """Rename `source` to `target`, overwriting it.

    If `target` exists, a rename raises on SMB and silently does nothing on WebHDFS. `target` is then moved to its
    backup path first, and is restored if the replacement fails.
    """
    try:
        _rename_remote_file(source, target)
        return
    except ResourceError:
        if not path_exists(source) or not path_exists(target):
            raise
    backup = get_backup_path(target)
    remove_path(backup)  # a killed process may have left one
    try:
        _rename_remote_file(target, backup)
        _rename_remote_file(source, target)
    except BaseException:
        with suppress(OSError, ResourceError):  # an outage must not hide the original error
            if not path_exists(target):
                _rename_remote_file(backup, target)
        raise
    remove_path(backup)


def _rename_remote_file(source: UPath, target: UPath) -> None:
    with translate_io_errors(target):
        source.fs.mv(source.path, target.path)
        if source.fs.exists(source.path):
            raise OSError(f"the file system did not rename {source.name} to {target.name}")


def write_file(path: Location, *buffers: BytesLike, durable: bool = False) -> None:
    """Atomically write the concatenation of `buffers` to `path`.

    Pass `durable=True` if the file replaces data that must survive a crash or a failed upload.
    """
    chunks = cast(Sequence[bytes], buffers)  # NumPy's stubs declare the buffer protocol only from Python 3.12
    # This takes one request, and `open_atomic_write` takes three or more. Only the drivers that defer their commit
    # are trusted to keep the old file if the request fails.
    if isinstance(path, CloudPath) and (path.protocol in _DEFERRED_COMMIT_PROTOCOLS or not durable):
        with translate_io_errors(path):
            path.fs.pipe_file(path.path, b"".join(chunks))
        return
    with open_atomic_write(path, durable) as file:
        for chunk in chunks:
            file.write(chunk)


def make_directory(path: Location, parents: bool = False, mode: int = 0o777) -> None:
    """Create a directory unless it exists. `parents` and `mode` apply to local paths only.

    Tasks should not pass `parents`, so that one which outlives its job cannot recreate a removed scratch directory.
    """
    if isinstance(path, Path):
        path.mkdir(mode, parents, exist_ok=True)
    elif not isinstance(path, CloudPath):  # object stores have no directories, and their drivers would create a bucket
        with translate_io_errors(path):
            path.fs.makedirs(path.path, exist_ok=True)


def list_directory(path: Location) -> list[Location]:
    """Return the entries of a directory, or an empty list if `path` is not a directory."""
    try:
        with translate_io_errors(path):
            return list(path.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_file_sizes(directory: Location) -> dict[str, int]:
    """Return the size in bytes of every file under `directory`, by its relative POSIX path."""
    if isinstance(directory, Path):
        files = (Path(parent, name) for parent, _, names in os.walk(directory, followlinks=True) for name in names)
        return {file.relative_to(directory).as_posix(): file.lstat().st_size for file in files}
    with translate_io_errors(directory):
        entries = directory.fs.find(directory.path, detail=True)
    prefix = directory.path.rstrip("/") + "/"
    return {name.removeprefix(prefix): info["size"] for name, info in entries.items() if not name.endswith("/")}


def remove_path(path: Location) -> None:
    """Remove a file, or a directory with its contents. I/O errors are ignored."""
    with suppress(OSError, ResourceError), translate_io_errors(path):
        # fsspec treats every name as a glob pattern, so names are escaped.
        if isinstance(path, CloudPath):  # `recursive=True` would send a listing request for each object
            path.fs.rm([glob.escape(name) for name in path.fs.find(path.path)])
        elif not isinstance(path, Path):
            path.fs.rm(glob.escape(path.path), recursive=True)
        elif path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def fsync_paths(*paths: Path) -> None:
    """Flush local files or directories to the disk. Do nothing on a system that is not POSIX."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_free_disk_bytes(path: Location) -> float:
    """Return the free space on the file system of `path`, which need not exist yet. Return infinity for a URL."""
    if not isinstance(path, Path):
        return math.inf
    existing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    return shutil.disk_usage(existing_path).free


def get_file_signature(path: Location) -> str:
    """Return text that changes whenever the file does.

    For a local file it includes the ctime, which changes even if a copy preserves the size and the mtime.
    """
    if isinstance(path, Path):
        stat = path.stat()
        return f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    with translate_io_errors(path):
        info = path.fs.info(path.path)  # not `fs.ukey`, which over HTTP depends on the URL alone
    stable_info = {key: value for key, value in info.items() if key not in _ACCESS_TIME_KEYS}
    return f"{format_location(path)} {stable_info}"
