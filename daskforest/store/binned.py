"""Write and read a binned table on disk: a *store*. docs/formats.md specifies the layout and the array names.

Chunk i of every per-row array belongs to block i. In array names, "codes" means bin indices and "numbers" raw values.

A sparse store keeps its entries in variable-length arrays instead. A task does not know how many entries precede its
row range, so each writes a separate pair of arrays, "features-N" and "codes-N", in which N is the index of its first
block. The array "block_entries" has one `EntryRange` per block.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.core.paths import Location, LocationLike
from daskforest.core.schema import Schema
from daskforest.store.arrays import AppendableArray
from daskforest.store.blocks import (
    ArrayLayout,
    Block,
    RawBlock,
    cast_to_block,
    find_numeric_features,
    get_block_layout,
    rechunk_blocks,
)
from daskforest.store.container import ContainerReader, StagedWrite
from daskforest.store.manifest import ManifestSection

_ENTRIES_PER_CHUNK = 2**17


class EntryRange(NamedTuple):
    """The location of one sparse block's entries: `[start:stop]` of the arrays whose names end in `array_suffix`."""

    array_suffix: int
    start: int
    stop: int


class StoreWriter:
    """Create the arrays of a new store. Tasks then write ranges of whole blocks through copies of this object."""

    def __init__(
        self,
        staged_write: StagedWrite,
        schema: Schema,
        n_rows: int,
        block_rows: int,
        is_sparse: bool,
        keeps_raw: bool = False,
    ) -> None:
        self._staged_write = staged_write
        self._block_rows = block_rows
        self._is_sparse = is_sparse
        self._bin_dtype = schema.bin_dtype
        layouts = get_block_layout(schema, n_rows, keeps_raw)
        if is_sparse:
            del layouts["codes"]
            layouts = {"row_sizes": ArrayLayout((n_rows,), np.dtype(np.uint32)), **layouts}
        if keeps_raw:
            staged_write.manifest.update(has_raw=True)
        # One per field of a block. An empty array, such as the weights of an unweighted table, is not stored.
        self._arrays = [
            staged_write.create_array(name, shape, dtype, block_rows) if all(shape) else None
            for name, (shape, dtype) in layouts.items()
        ]
        staged_write.manifest.update(n_rows=n_rows, block_rows=block_rows, is_sparse=is_sparse)

    def write_blocks(self, first_row: int, input_blocks: Iterable[Block]) -> list[EntryRange]:
        """Write consecutive blocks of any size, from `first_row`, which must be a multiple of `block_rows`.

        Return the entry range of each stored block, or an empty list for a dense table.
        """
        first_block_index = first_row // self._block_rows
        entry_ranges: list[EntryRange] = []
        stored_blocks = rechunk_blocks(input_blocks, self._block_rows)
        block_arrays: Iterable[Sequence[Array]] = stored_blocks
        if self._is_sparse:
            block_arrays = self._write_entries(first_block_index, stored_blocks, entry_ranges)
        for block_index, chunks in enumerate(block_arrays, first_block_index):
            for array, chunk in zip(self._arrays, chunks, strict=True):
                if array is not None:
                    array.write_chunk(block_index, chunk)
        return entry_ranges

    def _write_entries(
        self, array_suffix: int, sparse_blocks: Iterable[Block], entry_ranges: list[EntryRange]
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Write each block's entries, append their range to `entry_ranges`, and yield the block's per-row arrays."""
        features = self._create_entry_array(f"features-{array_suffix}", np.dtype(np.uint32))
        bin_indices = self._create_entry_array(f"codes-{array_suffix}", self._bin_dtype)
        for block in sparse_blocks:
            matrix = block.X_binned
            entry_ranges.append(EntryRange(array_suffix, bin_indices.n_rows, bin_indices.n_rows + matrix.nnz))
            features.append(matrix.indices)
            bin_indices.append(matrix.data)
            yield np.diff(matrix.indptr), block.target, block.weights
        features.close()
        bin_indices.close()

    def _create_entry_array(self, name: str, dtype: np.dtype) -> AppendableArray:
        return AppendableArray(self._staged_write.directory / name, np.empty(0, dtype), _ENTRIES_PER_CHUNK)

    def finalize_store(self, schema: Schema, task_entry_ranges: Sequence[Sequence[EntryRange]]) -> None:
        """Write the complete schema, and the results of all `write_blocks` calls, which must be in row order."""
        if self._is_sparse:
            entry_ranges = [entry_range for task_ranges in task_entry_ranges for entry_range in task_ranges]
            self._staged_write.write_array("block_entries", np.array(entry_ranges, np.int64))
        self._staged_write.write_schema(schema)


class BinnedStore:
    """A table that `ingest` has binned. Pass it to `fit` instead of X and y."""

    def __init__(self, path: LocationLike) -> None:
        self._reader = ContainerReader(path, "store")
        self.schema = self._reader.read_schema()
        with self._reader.translate_read_errors("its manifest"):
            manifest = ManifestSection(self._reader.manifest)
            self.n_rows: int = manifest.get_value("n_rows", int)
            self.block_rows: int = manifest.get_value("block_rows", int)
            is_sparse = manifest.get_value("is_sparse", bool)
            # int64[n_blocks, 3], with the fields of EntryRange
            self._entry_ranges: Array | None = self._reader.read_array("block_entries") if is_sparse else None

    @property
    def path(self) -> Location:
        """The location of the store."""
        return self._reader.path

    @property
    def generation(self) -> str:
        """An identifier that changes whenever the store is overwritten."""
        return self._reader.directory.name

    @property
    def n_entries(self) -> int | None:
        """The number of stored entries of a sparse table, or None for a dense table."""
        if self._entry_ranges is None:
            return None
        starts, stops = self._entry_ranges[:, 1], self._entry_ranges[:, 2]
        return int((stops - starts).sum())

    @property
    def has_raw_values(self) -> bool:
        """Whether the table was ingested with `keep_raw`."""
        return bool(self._reader.manifest.get("has_raw"))

    def read_block(self, index: int) -> Block:
        """Read and validate one block. Raise `StoreError` if it is corrupt."""
        return self._read_binned_block(index)

    def read_raw_block(self, index: int) -> RawBlock:
        """Read one block with its raw values. The store must have them."""
        block = self._read_binned_block(index)
        n_numeric_features = len(find_numeric_features(self.schema))
        layout = ArrayLayout((block.n_rows, n_numeric_features), np.dtype(np.float64))
        with self._reader.translate_read_errors(f"block {index}"):
            raw_values = self._reader.read_chunk("numbers", index) if n_numeric_features else np.empty(layout.shape)
            _check_layout("numbers", raw_values, layout)
        return RawBlock(*block, raw_values)

    def _read_binned_block(self, index: int) -> Block:
        reader = self._reader
        with reader.translate_read_errors(f"block {index}"):
            if self._entry_ranges is None:
                X_binned = reader.read_chunk("codes", index)
            else:
                X_binned = self._read_sparse_matrix(index, self._entry_ranges[index])
            target = reader.read_chunk("target", index)
            weights = reader.read_chunk("weights", index) if self.schema.weights else np.empty(0)
            block = Block(X_binned, target, weights)
            self._validate_block(block, index)
        return block

    def _read_sparse_matrix(self, index: int, entry_range: Array) -> scipy.sparse.csr_array:
        array_suffix, start, stop = entry_range.tolist()
        row_sizes = self._reader.read_chunk("row_sizes", index)
        features = self._reader.read_array(f"features-{array_suffix}", start, stop)
        bin_indices = self._reader.read_array(f"codes-{array_suffix}", start, stop)
        offset_dtype = np.int32 if len(bin_indices) < 2**31 else np.int64
        row_offsets = np.cumsum(np.insert(row_sizes, 0, 0), dtype=offset_dtype)
        shape = (len(row_sizes), self.schema.n_features)
        matrix = scipy.sparse.csr_array((bin_indices, features.view(np.int32), row_offsets), shape)
        matrix.check_format()
        return matrix

    def _validate_block(self, block: Block, index: int) -> None:
        """Check shapes, dtypes and ranges, because kernels index histograms by bin and class without bounds checks."""
        n_rows = min(self.block_rows, self.n_rows - index * self.block_rows)
        for array, (name, layout) in zip(block, get_block_layout(self.schema, n_rows).items(), strict=True):
            _check_layout(name, array, layout)
        bin_indices = block.X_binned if self._entry_ranges is None else block.X_binned.data
        _check_indices("codes", bin_indices, self.schema.max_n_bins)
        if self.schema.target.classes is not None:
            _check_indices("target", block.target, len(self.schema.target.classes))

    def __repr__(self) -> str:
        return f"BinnedStore({str(self.path)!r}: {self.n_rows:,} rows, {self.schema.n_columns:,} columns)"


def _check_layout(name: str, array: Array, layout: ArrayLayout) -> None:
    if (array.shape, array.dtype) != layout:
        raise ValueError(
            f"array {name!r} does not match the schema: it has shape {array.shape} and dtype {array.dtype}; "
            f"expected {layout.shape} and {layout.dtype}"
        )


def _check_indices(name: str, indices: Array, limit: int) -> None:
    max_index = indices.max(initial=0)
    if max_index >= limit:
        raise ValueError(f"array {name!r} does not match the schema: it has index {max_index}; expected under {limit}")


class RawValueStore(BinnedStore):
    """A view of an open store with raw values, whose `read_block` returns `RawBlock`s."""

    def __init__(self, store: BinnedStore) -> None:
        # The path is not opened again, because the store could have been overwritten in the meantime.
        self._reader = store._reader
        self._entry_ranges = store._entry_ranges
        self.schema = store.schema
        self.n_rows = store.n_rows
        self.block_rows = store.block_rows

    def read_block(self, index: int) -> Block:
        """Read one block with its raw values."""
        return cast_to_block(self.read_raw_block(index))
