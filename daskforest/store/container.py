"""Write and read the *container*: the Zarr group that holds a binned store or a saved model.

A container's arrays are in a *generation*, a subgroup with a random name that is never modified once it is complete.
The root's `zarr.json` holds the *manifest*, a JSON object that names the current generation and has a checksum of
itself and of each array's metadata. Replacing that one file is the only step that changes what a reader sees, so a
save is atomic. docs/formats.md specifies the layout.
"""

import glob
import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from daskforest.core.dtypes import Array
from daskforest.core.errors import DamagedStoreError, ResourceError, StoreError
from daskforest.core.filesystem import (
    fsync_paths,
    get_backup_path,
    get_file_type,
    list_directory,
    list_file_sizes,
    make_directory,
    open_input,
    path_exists,
    read_file,
    remove_path,
    write_file,
)
from daskforest.core.paths import Location, LocationLike, format_location, is_local, resolve_location
from daskforest.core.schema import Schema
from daskforest.core.version import VERSION
from daskforest.store.arrays import ZARR_METADATA_FILENAME, ChunkedArray, encode_group_metadata
from daskforest.store.manifest import ManifestSection
from daskforest.store.schema_codec import decode_schema, encode_schema

ContentType = Literal["store", "model"]

# The versions that can be read. A writer records the lowest that can represent its content, so that older releases
# read as much as they can.
FORMAT_VERSIONS: dict[ContentType, tuple[int, ...]] = {"store": (1, 2), "model": (1, 2, 3, 4, 5, 6)}
# The first versions whose schema has the key "parsing".
_PARSING_FORMAT_VERSIONS: dict[ContentType, int] = {"store": 2, "model": 6}

_GENERATION_PATTERN = re.compile(r"g-[0-9a-f]{16}")

_PICKLE_SUFFIXES = {".pkl", ".pickle", ".joblib"}
_PICKLE_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # the PROTO opcode and a protocol number


def compute_json_digest(value: object) -> str:
    """Return the SHA-256 digest of a JSON value. It does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _read_root_metadata(path: Location) -> bytes:
    metadata_path = path / ZARR_METADATA_FILENAME
    try:
        return read_file(metadata_path)
    except FileNotFoundError:
        if isinstance(metadata_path, Path):
            raise
        return read_file(get_backup_path(metadata_path))  # a save is between its two renames, or was killed there


def _read_manifest(path: Location) -> dict[str, Any]:
    """Return the manifest without validating it, or an empty dict if `path` is not a container."""
    try:
        return dict(json.loads(_read_root_metadata(path))["attributes"]["daskforest"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def read_content_type(path: LocationLike) -> str | None:
    """Return "store" or "model", or None if `path` is not a container."""
    location = resolve_location(path)
    try:
        return _read_manifest(location).get("content")
    except ResourceError:  # for a missing key, S3 responds with 403 and not 404 if the bucket cannot be listed
        if glob.has_magic(str(location)) or get_file_type(location) == "file":
            return None
        raise


def read_generation(path: Location) -> str | None:
    """Return the name of the current generation, or None if `path` is not a container."""
    return _read_manifest(path).get("generation")


def _check_generation_name(generation: str) -> None:
    """The name becomes part of a path that may be removed, so it must not refer to any other directory."""
    if not _GENERATION_PATTERN.fullmatch(generation):
        raise ValueError(f"the generation is {generation!r}; expected 'g-' and 16 hexadecimal digits")


def check_format_version(manifest: Mapping[str, object], content_type: ContentType, source_name: object) -> None:
    """Raise StoreError, naming `source_name`, if this release cannot read the manifest's format version."""
    version = manifest.get("format_version")
    if version not in FORMAT_VERSIONS[content_type]:
        raise StoreError(
            f"{source_name} has format version {version}, which daskforest {VERSION} cannot read; upgrade daskforest"
        )


def reject_pickle_file(path: LocationLike) -> None:
    """Raise StoreError with instructions if `path`, which should be a saved model, is a pickle or joblib file."""
    location = resolve_location(path)
    if get_file_type(location) != "file":
        return
    with open_input(location, readahead_bytes=0) as file:
        has_pickle_header = file.read(len(_PICKLE_HEADERS[0])) in _PICKLE_HEADERS
    if has_pickle_header or _PICKLE_SUFFIXES.intersection(location.suffixes):  # a compressed file has no such header
        raise StoreError(
            f"{path} is a pickle file, not a daskforest model. If daskforest 0.6.0 wrote it, convert it with "
            f"`daskforest migrate {path} --model OUT`; otherwise unpickle it in Python and call save()"
        )


def _is_unused(path: Location) -> bool:
    """Return whether `path` does not exist or is an empty directory.

    At a URL, a first save that was killed leaves a generation without a manifest. That also counts as empty.
    """
    file_type = get_file_type(path)
    if file_type != "directory":
        return file_type is None
    entries = list_directory(path)
    if is_local(path):
        return not entries
    return all(_GENERATION_PATTERN.fullmatch(entry.name) for entry in entries)


def check_replaceable(path: LocationLike, content_type: ContentType) -> None:
    """Raise StoreError unless `path` is unused or holds a container of `content_type`, and its parent exists."""
    location = resolve_location(path)
    if not _is_unused(location) and read_content_type(location) != content_type:
        raise StoreError(
            f"{path} exists and is not a daskforest {content_type}, so it is not replaced; choose another path"
        )
    if is_local(location) and not location.parent.is_dir():
        raise StoreError(f"cannot write {path}: the directory {location.parent} does not exist")


class StagedWrite:
    """A new generation, which readers see only after `commit`.

    Call `begin`, write the arrays and fill in `manifest`. Tasks can write arrays through pickled copies of this object.
    """

    # Lists of third-party objects by name. Only a container inside a pickle can hold them; see `memory_container`.
    embedded_objects: dict[str, list[object]] | None = None

    def __init__(self, path: LocationLike, content_type: ContentType, generation: str | None = None) -> None:
        """Pass `generation` to continue a staged write that an earlier process began."""
        self.path = resolve_location(path)
        self.content_type = content_type
        self.generation = generation or f"g-{uuid.uuid4().hex[:16]}"
        _check_generation_name(self.generation)
        self.manifest: dict[str, Any] = {}
        # A first local save is built in a temporary directory and renamed, so `path` never holds part of a container.
        self._temporary_root = self.path.parent / f".{self.path.name}.{self.generation}.partial"
        is_first_local_save = is_local(self.path) and not read_content_type(self.path)
        root = self._temporary_root if is_first_local_save else self.path
        self.directory = root / self.generation

    def begin(self) -> None:
        """Create the generation's directory. Raise StoreError if `path` must not be replaced."""
        check_replaceable(self.path, self.content_type)
        make_directory(self.directory, parents=True)
        write_file(self.directory / ZARR_METADATA_FILENAME, encode_group_metadata({}))

    def create_array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, chunk_rows: int | None = None
    ) -> ChunkedArray:
        """Create an array whose chunks the caller must all write. `chunk_rows` is as in `ChunkedArray.create`."""
        array = ChunkedArray.create(self.directory / name, shape, dtype, chunk_rows)
        array.write_metadata()
        return array

    def write_array(self, name: str, values: Array) -> None:
        """Write a whole array. Only its first dimension may be 0."""
        array = self.create_array(name, values.shape, values.dtype)
        for index, start in enumerate(range(0, len(values), array.chunk_rows)):
            array.write_chunk(index, values[start : start + array.chunk_rows])

    def write_schema(self, schema: Schema) -> None:
        """Set the manifest's "schema", and write the schema's arrays."""
        self.manifest["schema"], arrays = encode_schema(schema)
        for name, values in arrays.items():
            self.write_array(name, values)

    def compute_format_version(self) -> int:
        """Return the lowest format version that can represent both the content and its schema."""
        version: int = self.manifest.get("format_version", FORMAT_VERSIONS[self.content_type][0])
        if "parsing" in self.manifest.get("schema", ()):
            return max(version, _PARSING_FORMAT_VERSIONS[self.content_type])
        return version

    def commit(self, durable: bool = True) -> None:
        """Make this generation the current one, and remove the previous one.

        If `durable`, all files are flushed to the disk first, so that a power failure cannot expose an incomplete one.
        """
        manifest = {
            "content": self.content_type,
            "format_version": None,  # a placeholder that determines the order of the keys
            "written_by": VERSION,
            "generation": self.generation,
            "arrays": self._verify_arrays(),
            **self.manifest,
        }
        manifest["format_version"] = self.compute_format_version()
        manifest["sha256"] = compute_json_digest(manifest)
        previous_generation = str(read_generation(self.path))
        self._publish_manifest(manifest, durable)
        if read_generation(self.path) != self.generation:
            raise StoreError(
                f"cannot save {self.path}: its {ZARR_METADATA_FILENAME} was not replaced, "
                "or another process replaced it again"
            )
        if previous_generation != self.generation and _GENERATION_PATTERN.fullmatch(previous_generation):
            remove_path(self.path / previous_generation)

    def _publish_manifest(self, manifest: Mapping[str, object], durable: bool) -> None:
        root = self.directory.parent
        if durable and isinstance(self.directory, Path):
            fsync_paths(*self.directory.rglob("*"), self.directory, self.directory.parent)
        write_file(root / ZARR_METADATA_FILENAME, encode_group_metadata({"daskforest": manifest}), durable=durable)
        if isinstance(root, Path) and isinstance(self.path, Path):
            if root != self.path:
                root.replace(self.path)  # fails if anything but an empty directory has been created there
            if durable:
                fsync_paths(self.path, self.path.parent)

    def _verify_arrays(self) -> dict[str, str]:
        """Check that every chunk exists, and return the digest of each array's metadata by array name."""
        file_paths = list_file_sizes(self.directory).keys()
        digests = {}
        for file_path in sorted(file_paths):
            name, _, filename = file_path.partition("/")
            if file_path.endswith(".partial"):  # left by a process that was killed
                remove_path(self.directory / file_path)
            elif filename == ZARR_METADATA_FILENAME:
                metadata = json.loads(read_file(self.directory / file_path))
                digests[name] = compute_json_digest(metadata)
                for key in ChunkedArray.from_metadata(self.directory / name, metadata).iter_chunk_keys():
                    if f"{name}/{key}" not in file_paths:
                        raise StoreError(
                            f"{self.directory / name / key} was removed while {self.path} was being written"
                        )
        return digests

    def discard(self) -> None:
        """Remove this generation, unless it has been committed."""
        with suppress(ResourceError):  # an outage must not hide the original error
            if read_generation(self.path) != self.generation:
                remove_path(self.path / self.generation)
                if is_local(self.path):
                    remove_path(self._temporary_root)


@contextmanager
def open_staged_write(path: LocationLike, content_type: ContentType, durable: bool = True) -> Iterator[StagedWrite]:
    """Yield a new generation, which is committed when the `with` block ends and discarded if the block raises."""
    staged_write = StagedWrite(path, content_type)
    try:
        staged_write.begin()
        yield staged_write
        staged_write.commit(durable)
    except BaseException:
        staged_write.discard()
        raise


class ContainerReader:
    """Reads the generation that was current when the container was opened, and verifies every checksum."""

    embedded_objects: Mapping[str, list[object]] | None = None  # as in `StagedWrite`

    def __init__(self, path: LocationLike, content_type: ContentType) -> None:
        """Raise StoreError unless `path` is a container of `content_type` with an intact manifest."""
        self.path = resolve_location(path)
        self.content_type = content_type
        self.manifest = _read_manifest(self.path)
        self._check_content_type(path)
        check_format_version(self.manifest, content_type, path)
        with self.translate_read_errors("its manifest"):
            expected_digest = self.manifest.pop("sha256")
            if compute_json_digest(self.manifest) != expected_digest:
                raise ValueError("the checksum does not match")
            _check_generation_name(self.manifest["generation"])
        self.directory = self.path / self.manifest["generation"]
        self._arrays: dict[str, ChunkedArray] = {}

    def _check_content_type(self, path: LocationLike) -> None:
        """`path` is `self.path` as the user wrote it."""
        actual_type = self.manifest.get("content")
        if actual_type == self.content_type:
            return
        if actual_type:
            raise StoreError(f"{path} is a daskforest {actual_type}, not a {self.content_type}")
        if not path_exists(self.path):
            raise StoreError(f"no such {self.content_type}: {path}")
        if self.content_type == "model":
            reject_pickle_file(path)
        raise StoreError(f"{path} is not a daskforest {self.content_type}, or its {ZARR_METADATA_FILENAME} is damaged")

    @contextmanager
    def translate_read_errors(self, component: str) -> Iterator[None]:
        """Convert the errors of reading and validating `component`, such as "its schema", to a StoreError."""
        try:
            yield
        except (StoreError, ResourceError, ConnectionError, TimeoutError):
            raise
        except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise self._create_read_error(f"{component}: {error}") from error

    def _create_read_error(self, reason: str) -> StoreError:
        """Distinguish damage from a concurrent removal or save, which also makes files disappear."""
        subject = f"the {self.content_type} {self.path}"
        if not path_exists(self.path):
            return StoreError(f"{subject} was removed while it was in use")
        if read_generation(self.path) not in (self.manifest.get("generation"), None):
            return StoreError(f"{subject} was replaced while it was in use")
        return DamagedStoreError(f"{subject} is damaged: {reason}", format_location(self.path))

    def open_array(self, name: str) -> ChunkedArray:
        """Return an array's shape, dtype and chunk size, without reading its chunks."""
        if name not in self._arrays:
            with self.translate_read_errors(f"array {name!r}"):
                metadata = json.loads(read_file(self.directory / name / ZARR_METADATA_FILENAME))
                if compute_json_digest(metadata) != self.manifest["arrays"][name]:
                    raise ValueError("its metadata does not match the checksum in the manifest")
                self._arrays[name] = ChunkedArray.from_metadata(self.directory / name, metadata)
        return self._arrays[name]

    def read_chunk(self, name: str, index: int) -> Array:
        """Return the rows of one chunk, without the last chunk's padding."""
        array = self.open_array(name)
        with self.translate_read_errors(f"chunk {index} of {name!r}"):
            return array.read_chunk(index)[: array.shape[0] - index * array.chunk_rows]

    def read_array(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Return rows `start` to `stop`, by default all, as a new writable array."""
        if stop is None:
            stop = self.open_array(name).shape[0]
        return ArrayCursor(self, name).read_rows(start, stop)

    def read_schema(self) -> Schema:
        """Read and validate what `StagedWrite.write_schema` wrote."""
        with self.translate_read_errors("its schema"):
            return decode_schema(ManifestSection(self.manifest).get_section("schema"), self.read_array)

    def count_stored_bytes(self) -> int:
        """Return the total size of the generation's files."""
        return sum(list_file_sizes(self.directory).values())


class ArrayCursor:
    """Reads row ranges of one array. It caches the last chunk, so consecutive ranges decode each chunk once."""

    def __init__(self, reader: ContainerReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._chunk_index = -1
        self._chunk = np.empty(0)

    def read_rows(self, start: int, stop: int) -> Array:
        """Return rows `start` to `stop` as a new writable array."""
        array = self._reader.open_array(self._name)
        rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
        if start == stop:
            return rows
        for chunk_index in range(start // array.chunk_rows, (stop - 1) // array.chunk_rows + 1):
            if chunk_index != self._chunk_index:
                self._chunk = self._reader.read_chunk(self._name, chunk_index)
                self._chunk_index = chunk_index
            chunk_start = chunk_index * array.chunk_rows
            copy_start = max(start, chunk_start)
            copy_stop = min(stop, chunk_start + array.chunk_rows)
            rows[copy_start - start : copy_stop - start] = self._chunk[
                copy_start - chunk_start : copy_stop - chunk_start
            ]
        return rows
