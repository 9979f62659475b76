"""Write and read staged tables, which give random access to inputs that can only be read sequentially.

CSV files, LIBSVM files and Dask collections are *staged*: converted once to chunks in a binary format. A chunk is a
file in the scratch directory, or a `bytes` object if there is no such directory. Chunk files have random names, so two
runs of the same task never write the same file.
"""

import io
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from daskforest.core.filesystem import open_atomic_write, open_input
from daskforest.core.paths import Location
from daskforest.readers.columns import Column, to_arrow_array
from daskforest.readers.table import ChunkedTable, Matrix, RawBatch, iterate_row_slices

MATRIX_CHUNK_BYTES = 2**22  # smaller than a chunk of columns, because a dense matrix is loaded whole

_COLUMN_CHUNK_BYTES = 2**24
_DENSE_READER_BYTES = 3 * MATRIX_CHUNK_BYTES
_READER_BYTES_PER_SPARSE_ENTRY = 16


class StagedChunk(NamedTuple):
    """Consecutive rows, serialized in one of three formats."""

    # "columns" is an Arrow IPC stream whose columns are named by position, "matrix" is .npy, and "sparse" is .npz.
    format: Literal["columns", "matrix", "sparse"]
    content: Location | bytes
    n_rows: int
    n_entries: int | None = None  # the number of stored values of a sparse chunk

    def open(self) -> BinaryIO:
        """Open the serialized content for reading."""
        return pa.BufferReader(self.content) if isinstance(self.content, bytes) else open_input(self.content)


class _ChunkOutput:
    """The destination of one chunk: a new file in `scratch_directory`, or a memory buffer if that is None."""

    def __init__(self, scratch_directory: Location | None) -> None:
        self._path = None if scratch_directory is None else scratch_directory / uuid.uuid4().hex
        self._exit_stack = ExitStack()
        if self._path is None:
            self.file: BinaryIO = io.BytesIO()
        else:
            self.file = self._exit_stack.enter_context(open_atomic_write(self._path))

    def close(self) -> Location | bytes:
        """Finish writing, and return the chunk's `content`."""
        self._exit_stack.close()
        if self._path is not None:
            return self._path
        assert isinstance(self.file, io.BytesIO)
        return self.file.getvalue()


def write_matrix(matrix: Matrix, scratch_directory: Location | None) -> StagedChunk:
    """Write a dense or sparse matrix as one uncompressed chunk."""
    output = _ChunkOutput(scratch_directory)
    if isinstance(matrix, np.ndarray):
        np.save(output.file, matrix, allow_pickle=False)
        return StagedChunk("matrix", output.close(), len(matrix))
    scipy.sparse.save_npz(output.file, matrix, compressed=False)
    return StagedChunk("sparse", output.close(), matrix.shape[0], matrix.nnz)


class ColumnWriter:
    """Write batches of columns as chunks. A chunk ends when it is large, or when the type of a column changes.

    `chunks` is complete only after `close`.
    """

    def __init__(self, scratch_directory: Location | None) -> None:
        self.chunks: list[StagedChunk] = []
        self.n_rows = 0
        self._scratch_directory = scratch_directory
        self._stream: pa.ipc.RecordBatchStreamWriter | None = None
        self._schema: pa.Schema | None = None
        self._chunk_bytes = 0
        self._chunk_start = 0

    def write(self, columns: Mapping[int, Column]) -> None:
        """Append one batch. `columns` maps each position to the values of that column."""
        batch = pa.record_batch({str(position): to_arrow_array(column) for position, column in columns.items()})
        if self._stream is None or batch.schema != self._schema or self._chunk_bytes > _COLUMN_CHUNK_BYTES:
            self.close()
            self._output = _ChunkOutput(self._scratch_directory)
            self._schema = batch.schema
            options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
            self._stream = pa.ipc.new_stream(self._output.file, batch.schema, options=options)
        self._stream.write_batch(batch)
        self._chunk_bytes += batch.nbytes
        self.n_rows += len(batch)

    def close(self) -> None:
        """Finish the current chunk, if there is one."""
        if self._stream is None:
            return
        self._stream.close()
        self.chunks.append(StagedChunk("columns", self._output.close(), self.n_rows - self._chunk_start))
        self._stream = None
        self._chunk_bytes = 0
        self._chunk_start = self.n_rows


class StagedTable(ChunkedTable):
    """A table that reads staged chunks. `input_paths` holds the file that each chunk was parsed from, if any."""

    def __init__(
        self,
        chunks: Sequence[StagedChunk],
        input_paths: Sequence[Location | None],
        names: Sequence[str] | None,
        types: Sequence[pa.DataType],
        n_columns: int,
    ) -> None:
        super().__init__(input_paths, [chunk.n_rows for chunk in chunks])
        self._chunks = chunks
        self.names = names
        self.types = types
        self.n_columns = n_columns
        self.reader_bytes = _DENSE_READER_BYTES
        entry_counts = [chunk.n_entries for chunk in chunks if chunk.n_entries is not None]
        if entry_counts:
            self.n_entries = sum(entry_counts)
            self.reader_bytes = _READER_BYTES_PER_SPARSE_ENTRY * max(entry_counts)

    def _get_chunk(self, chunk_index: int) -> StagedChunk:
        return self._chunks[chunk_index]

    def _read_chunks(
        self, chunk_indices: range, positions: Sequence[int], batch_rows: int
    ) -> Iterator[Iterator[RawBatch]]:
        return (self._read_chunk(chunk_index, positions, batch_rows) for chunk_index in chunk_indices)

    def _read_chunk(self, chunk_index: int, positions: Sequence[int], batch_rows: int) -> Iterator[RawBatch]:
        chunk = self._get_chunk(chunk_index)
        with chunk.open() as file:
            if chunk.format == "columns":
                yield from _read_columns(file, positions, batch_rows)
                return
            matrix = np.load(file, allow_pickle=False) if chunk.format == "matrix" else self._load_sparse_matrix(file)
        for rows in iterate_row_slices((0, chunk.n_rows), batch_rows):
            yield matrix[rows]

    def _load_sparse_matrix(self, file: BinaryIO) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(scipy.sparse.load_npz(file))


def _read_columns(file: BinaryIO, positions: Sequence[int], batch_rows: int) -> Iterator[list[pa.Array]]:
    """Read an Arrow stream, and concatenate consecutive batches while their total stays within `batch_rows`."""
    names = [str(position) for position in positions]
    with pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)) as batches:
        pending_batches: list[pa.RecordBatch] = []
        for batch in batches:
            if pending_batches and sum(map(len, pending_batches)) + len(batch) > batch_rows:
                yield pa.concat_batches(pending_batches).columns
                pending_batches = []
            pending_batches.append(batch.select(names))
        yield pa.concat_batches(pending_batches).columns
