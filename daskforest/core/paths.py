"""Conversion of users' paths and URLs to locations, and translation of the errors of remote file systems.

A *location* is an absolute `pathlib.Path` for a local file, or a `UPath` for a URL. A *driver* is the fsspec
implementation of a URL's protocol, such as s3fs.
"""

import errno
import os
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from upath import UPath

from daskforest.core.errors import DaskforestError, ParameterError, ResourceError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

Location = Path | UPath
LocationLike = str | os.PathLike[str] | UPath

_URL_PREFIX = re.compile(r"[\w:+.-]{2,}://")
# A password, which can contain a slash, or an HTTP query, which can contain a token.
_CREDENTIALS = re.compile(r"://[^/]*:.*@|https?://.*\?", re.IGNORECASE)
_FILE_URL_PREFIX = re.compile(r"file:(//(localhost(?=/))?|(?=/))", re.IGNORECASE)
# fsspec's caches never revalidate an entry, so they would return a replaced manifest or an outdated table.
_CACHE_PREFIX = re.compile(r"^((simplecache|filecache|blockcache)::)+")

_S3_PROTOCOLS = ("s3", "s3a")
# These drivers have no listings cache, and pass unknown options on to their client library.
_PROTOCOLS_WITHOUT_LISTINGS_CACHE = ("sftp", "ssh", "webdav")
# These drivers have one connection, which is not thread-safe.
_SINGLE_CONNECTION_PROTOCOLS = ("sftp", "ssh", "ftp")
_CONNECTION_LOCK = threading.RLock()


def is_local(path: Location) -> bool:
    """Return whether `path` is on the local file system, and not a URL."""
    return isinstance(path, Path)


def resolve_location(path: LocationLike, follow_symlinks: bool = True) -> Location:
    """Convert a user's path or URL to a location.

    A local path becomes absolute, so that it is valid on a worker with another working directory. A `file:` URL
    becomes a local path, and fsspec's cache prefixes are dropped. Raise ParameterError if a URL contains credentials
    or has no installed driver, and ResourceError if its server or bucket is unreachable.
    """
    if isinstance(path, UPath) and path.protocol == "file":
        path = path.path  # unlike the URL, this is not percent-encoded
    original_text = str(path) if isinstance(path, UPath) else os.fspath(path)
    text = _CACHE_PREFIX.sub("", original_text)

    file_url_prefix = _FILE_URL_PREFIX.match(text)
    if file_url_prefix:
        text = unquote(text[file_url_prefix.end() :])
    elif _URL_PREFIX.match(text):
        storage_options = dict(path.storage_options) if isinstance(path, UPath) else {}
        if text != original_text:  # the options are those of the cache, and contain those of the driver
            storage_options = storage_options.get("target_options", {})
        return _resolve_url(text, storage_options)

    # `Path.expanduser` raises for a name such as "~data" if there is no such user.
    local_path = Path(os.path.expanduser(text))  # noqa: PTH111
    return local_path.resolve() if follow_symlinks else local_path.absolute()


def format_location(path: Location) -> str:
    """Return text that `resolve_location` accepts. `str(path)` omits the host of protocols such as sftp and webhdfs."""
    if isinstance(path, Path) or "host" not in path.storage_options:
        return str(path)
    options = path.storage_options
    user = options.get("username") or options.get("user")
    user_prefix = f"{user}@" if user else ""
    port_suffix = f":{options['port']}" if options.get("port") else ""
    return f"{path.protocol}://{user_prefix}{options['host']}{port_suffix}{path.path}"


def _resolve_url(url: str, storage_options: dict[str, Any]) -> UPath:
    """Return a UPath whose driver is loaded. `storage_options` is modified."""
    protocol = url.partition("://")[0]
    if _CREDENTIALS.search(url):  # URLs are written to logs and run records
        raise ParameterError(
            f"{protocol}:// URLs must hold no password or query; "
            "set credentials in environment variables or in fsspec's configuration"
        )
    if protocol not in _PROTOCOLS_WITHOUT_LISTINGS_CACHE:
        storage_options["use_listings_cache"] = False  # other processes write to the same directories
    if protocol in _S3_PROTOCOLS:
        storage_options.setdefault("max_concurrency", 1)  # otherwise each read first requests the object's size
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "UPath .* not explicitly implemented")
            path = UPath(url, **storage_options)
        filesystem = path.fs  # imports the driver, which may connect
        if protocol in _S3_PROTOCOLS:
            _require_bucket(filesystem, path.drive)
    except ImportError as error:
        package = "daskforest[s3]" if protocol in _S3_PROTOCOLS else "its fsspec driver"
        raise ParameterError(f"cannot open {url}: install {package} ({error})") from error
    except Exception as error:
        raise _create_unreachable_error(url, error) from error
    return path


@lru_cache
def _require_bucket(filesystem: "AbstractFileSystem", bucket: str) -> None:
    """Raise FileNotFoundError if an S3 bucket does not exist.

    A missing bucket would appear empty until the first write, which may come after hours of training.
    """
    with suppress(PermissionError):  # the credentials may be restricted to a prefix
        try:
            filesystem.info(bucket)
        except FileNotFoundError:
            raise FileNotFoundError(f"the bucket {bucket} does not exist") from None


def _create_unreachable_error(url: str, cause: Exception) -> ResourceError:
    return ResourceError(f"cannot reach {url}: {str(cause) or type(cause).__name__}")


@contextmanager
def translate_io_errors(path: Location) -> Iterator[None]:
    """Convert the errors of a driver, which can be of any type, to errors that name the URL.

    A missing file raises FileNotFoundError. Other failures raise ResourceError, so that callers do not mistake an
    outage for a corrupt file. Errors on a local path are unchanged.

    The block also holds a lock if the driver is not thread-safe, so every call to a driver must be inside one.
    """
    needs_lock = getattr(path, "protocol", None) in _SINGLE_CONNECTION_PROTOCOLS
    try:
        with _CONNECTION_LOCK if needs_lock else nullcontext():
            yield
    except Exception as error:
        if is_local(path) or isinstance(error, DaskforestError | MemoryError | NotADirectoryError):
            raise
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), format_location(path)) from error
        raise _create_unreachable_error(format_location(path), error) from error


def is_fsspec_error(error: Exception) -> bool:
    """Return whether the traceback of `error` passes through fsspec."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("fsspec.") for frame, _ in frames)
