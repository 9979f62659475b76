"""Read and write Zarr arrays that are chunked along their first axis.

The zarr library only generates the metadata; chunks are encoded and decoded here. Its reads treat an absent chunk as
zeros, run any codec that the metadata names, and are several times slower on the small reads that level passes
repeat. Its writes run on a thread that a signal does not stop.

A chunk file contains `chunk_rows` rows in C order, optionally compressed with Blosc, followed by a CRC-32C checksum.
The last chunk is padded with zeros. An array in a `MemoryDirectory` is one plain buffer, and has no files.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple, cast

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc
from numpy.typing import DTypeLike
from zarr.codecs import BloscCodec, Crc32cCodec

from daskforest.core.dtypes import Array
from daskforest.core.filesystem import make_directory, read_byte_array, write_file
from daskforest.core.paths import Location

ZARR_METADATA_FILENAME = "zarr.json"
CHUNK_BYTES = 2**21  # the maximum size of a compressed array's chunks before compression

_NUMPY_DTYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4", "int64": "<i8", "float32": "<f4", "float64": "<f8"}
_COMPRESSOR_NAME: Final = "zstd"
_COMPRESSION_LEVEL = 1
_CHECKSUM_BYTES = 4


def _compute_checksum(content: bytes | Array) -> bytes:
    return bytes(google_crc32c.value(content).to_bytes(_CHECKSUM_BYTES, "little"))


class ChunkedArray(NamedTuple):
    """A handle to one Zarr array. It contains no data, so tasks can write separate chunks through copies of it."""

    directory: Location
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    is_compressed: bool

    @classmethod
    def create(
        cls, directory: Location, shape: tuple[int, ...], dtype: DTypeLike, chunk_rows: int | None = None
    ) -> "ChunkedArray":
        """Create the directory of a new array, without metadata or chunks.

        With `chunk_rows`, the array is uncompressed, for data that is read many times. Otherwise it is compressed in
        chunks of up to `CHUNK_BYTES`, and `shape[0]` may be 0 if the number of rows is not yet known.
        """
        dtype = np.dtype(dtype)
        is_compressed = not chunk_rows
        if not chunk_rows:
            max_chunk_rows = max(1, CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize))
            chunk_rows = min(shape[0], max_chunk_rows) if shape[0] else max_chunk_rows
        if isinstance(directory, MemoryDirectory):
            return _MemoryArray(directory, shape, dtype, chunk_rows, is_compressed=False)
        make_directory(directory)
        return cls(directory, shape, dtype, chunk_rows, is_compressed)

    @classmethod
    def from_metadata(cls, directory: Location, metadata: Mapping[str, Any]) -> "ChunkedArray":
        """Open an existing array from the parsed content of its metadata file."""
        chunk_rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
        is_compressed = any(codec["name"] == "blosc" for codec in metadata["codecs"])
        dtype = np.dtype(_NUMPY_DTYPES[metadata["data_type"]])
        return cls(directory, tuple(metadata["shape"]), dtype, chunk_rows, is_compressed)

    @property
    def row_bytes(self) -> int:
        """The uncompressed size of one row."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def n_bytes(self) -> int:
        """The uncompressed size of the array, without padding."""
        return self.shape[0] * self.row_bytes

    def iter_chunk_keys(self) -> Iterator[str]:
        """Yield the path of every chunk file, relative to `directory`."""
        n_chunks = (self.shape[0] + self.chunk_rows - 1) // self.chunk_rows
        return map(self._format_chunk_key, range(n_chunks))

    def _format_chunk_key(self, index: int) -> str:
        other_axis_indices = ["0" for _ in self.shape[1:]]
        return "/".join(["c", str(index), *other_axis_indices])

    def write_metadata(self) -> None:
        """Write the metadata file, with which any Zarr library can read the array."""
        blosc_codec = BloscCodec(
            cname=_COMPRESSOR_NAME, clevel=_COMPRESSION_LEVEL, shuffle="shuffle", typesize=self.row_bytes
        )
        memory_store: dict[str, zarr.core.buffer.Buffer] = {}
        zarr.create_array(
            memory_store,
            shape=self.shape,
            dtype=self.dtype,
            chunks=(self.chunk_rows, *self.shape[1:]),
            compressors=[blosc_codec, Crc32cCodec()] if self.is_compressed else [Crc32cCodec()],
        )
        write_file(self.directory / ZARR_METADATA_FILENAME, memory_store[ZARR_METADATA_FILENAME].to_bytes())

    def write_chunk(self, index: int, rows: Array) -> int:
        """Write up to `chunk_rows` rows as one chunk, and return its stored size in bytes, without the checksum."""
        if len(rows) < self.chunk_rows:
            pad_widths = [(0, self.chunk_rows - len(rows))] + [(0, 0)] * (rows.ndim - 1)
            rows = np.pad(rows, pad_widths)
        content = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8)
        if self.is_compressed:
            content = blosc.compress(
                content, _COMPRESSOR_NAME.encode(), _COMPRESSION_LEVEL, blosc.SHUFFLE, typesize=self.row_bytes
            )
        # The array's directory is never created here: it is deleted when a job ends, and a task that is still running
        # must not create it again.
        *subdirectory_names, filename = self._format_chunk_key(index).split("/")
        directory = self.directory
        for name in subdirectory_names:
            directory = directory / name
            make_directory(directory)
        write_file(directory / filename, content, _compute_checksum(content))
        return len(content)

    def read_chunk(self, index: int) -> Array:
        """Return `chunk_rows` rows, including the last chunk's padding. Raise `ValueError` if they are corrupt."""
        key = self._format_chunk_key(index)
        file_content = read_byte_array(self.directory / key)
        content = file_content[:-_CHECKSUM_BYTES]
        if _compute_checksum(content) != file_content[-_CHECKSUM_BYTES:].tobytes():
            raise ValueError(f"the checksum does not match the content of chunk {self.directory.name}/{key}")
        if self.is_compressed:
            content = np.frombuffer(blosc.decompress(content), np.uint8)
        return content.view(self.dtype).reshape(self.chunk_rows, *self.shape[1:])


class MemoryDirectory:
    """A replacement for a directory, which collects the arrays that are written to `directory / name` in memory."""

    def __init__(self) -> None:
        self.subdirectories: dict[str, MemoryDirectory] = {}
        # If this is the directory of an array: its rows in C order, and its shape and dtype.
        self.content = bytearray()
        self.array: ChunkedArray | None = None

    def __truediv__(self, name: str) -> "MemoryDirectory":
        return self.subdirectories.setdefault(name, MemoryDirectory())

    def get_arrays(self) -> dict[str, Array]:
        """Return the arrays in the subdirectories, sorted by name, without copying them."""
        return {
            name: np.frombuffer(directory.content, directory.array.dtype).reshape(directory.array.shape)
            for name, directory in sorted(self.subdirectories.items())
            if directory.array is not None
        }


class _MemoryArray(ChunkedArray):
    """An array that is being written to a `MemoryDirectory`."""

    def write_metadata(self) -> None:
        cast(MemoryDirectory, self.directory).array = self

    def write_chunk(self, index: int, rows: Array) -> int:
        content = cast(MemoryDirectory, self.directory).content
        chunk = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        start = index * self.chunk_rows * self.row_bytes
        content.extend(bytes(max(0, start - len(content))))  # chunks may be written in any order
        if start == len(content):
            content.extend(chunk)  # slice assignment would make a temporary copy
        else:
            content[start : start + len(chunk)] = chunk
        return len(chunk)


def encode_group_metadata(attributes: Mapping[str, object]) -> bytes:
    """Return the metadata file of a Zarr group with the given JSON attributes."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(group, indent=1, allow_nan=False).encode()


class AppendableArray:
    """A new array of unknown length. Appended rows are buffered until they fill a chunk, so each is written once."""

    def __init__(self, directory: Location, prototype: Array, chunk_rows: int | None = None) -> None:
        """Take the dtype and row shape from `prototype`. `chunk_rows` is as in `ChunkedArray.create`."""
        row_shape = prototype.shape[1:]
        self._array = ChunkedArray.create(directory, (0, *row_shape), prototype.dtype, chunk_rows)
        self._chunk_rows = self._array.chunk_rows
        self._buffer = np.empty((self._chunk_rows, *row_shape), prototype.dtype)
        self.n_rows = 0  # including the buffered rows
        self.stored_bytes = 0  # the size of the chunks that `append` wrote

    @property
    def buffered_rows(self) -> Array:
        """A view of the rows that are not yet written."""
        return self._buffer[: self.n_rows % self._chunk_rows]

    def restore_state(self, n_rows: int, buffered_rows: Array) -> None:
        """Resume from the state of an interrupted process. Raise if a chunk that it wrote is missing or corrupt."""
        self.n_rows = n_rows
        np.copyto(self.buffered_rows, buffered_rows.reshape(self.buffered_rows.shape), "equiv")
        for index in range(n_rows // self._chunk_rows):
            self._array.read_chunk(index)

    def append(self, rows: Array) -> None:
        """Append rows, and write every chunk that they complete."""
        while len(rows):
            chunk_index, offset = divmod(self.n_rows, self._chunk_rows)
            n_copied_rows = min(len(rows), self._chunk_rows - offset)
            self._buffer[offset : offset + n_copied_rows] = rows[:n_copied_rows]
            self.n_rows += n_copied_rows
            rows = rows[n_copied_rows:]
            if offset + n_copied_rows == self._chunk_rows:
                self.stored_bytes += self._array.write_chunk(chunk_index, self._buffer)

    def close(self) -> None:
        """Write the buffered rows and the metadata."""
        if len(self.buffered_rows):
            self._array.write_chunk(self.n_rows // self._chunk_rows, self.buffered_rows)
        self._array._replace(shape=(self.n_rows, *self._buffer.shape[1:])).write_metadata()
