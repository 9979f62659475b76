"""Binned rows in memory, and the interface of a binned table.

A *block* is a set of rows with their bin indices, targets and weights. A `BinnedTable` is a sequence of blocks of
`block_rows` consecutive rows, of which only the last can be shorter. *Raw values* are the values that numeric features
had before binning; local experts and oblique splits need them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema

# Bin indices of shape [n_rows, n_features]: a NumPy array, or a CSR array that omits the entries in each feature's bin
# for zero. It is not a union because callers select the case by `n_entries`, which a type checker cannot follow.
BinnedMatrix: TypeAlias = Any

_IN_MEMORY_BLOCK_ROWS = 2**16


class Block(NamedTuple):
    """Binned rows of a dense or sparse table."""

    X_binned: BinnedMatrix
    target: Array  # uint16 indices into the schema's classes or, without classes, float64[n_rows, n_targets]
    weights: Array  # float64[n_rows]; empty if the table is unweighted

    @property
    def n_rows(self) -> int:
        return len(self.target)

    def slice_rows(self, start: int, stop: int) -> "Block":
        """Return the rows in [start, stop). Dense arrays are views; a sparse matrix is copied unless all is kept."""
        if start == 0 and stop >= self.n_rows:
            return self
        return Block(*(array[start:stop] for array in self))

    def take(self, rows: Array) -> "Block":
        """Return a copy of the given rows."""
        weights = self.weights[rows] if len(self.weights) else self.weights
        return Block(self.X_binned[rows], self.target[rows], weights)

    def make_writable(self) -> "Block":
        """Copy any read-only array. Arrays from the network can be read-only, which is a separate type in Numba."""
        return Block(
            *(np.require(array, requirements="W") if isinstance(array, np.ndarray) else array for array in self)
        )


class RawBlock(NamedTuple):
    """A dense block with raw values. Its first three fields are those of `Block`."""

    X_binned: Array
    target: Array  # empty for rows to predict
    weights: Array
    raw_values: Array  # float64[n_rows, n_numeric_features]

    @property
    def n_rows(self) -> int:
        return len(self.X_binned)

    @property
    def weights_or_none(self) -> Array | None:
        """The weights as scikit-learn's `sample_weight`: None if the table is unweighted."""
        return self.weights if len(self.weights) else None

    def slice_rows(self, start: int, stop: int) -> "RawBlock":
        """Return views of the rows in [start, stop)."""
        return RawBlock(*(array[start:stop] for array in self))

    def take(self, rows: Array) -> "RawBlock":
        """Return a copy of the rows with the given indices."""
        return RawBlock(*(array.take(rows, axis=0) if len(array) else array for array in self))

    def make_writable(self) -> "RawBlock":
        """Copy any read-only array, like `Block.make_writable`."""
        return RawBlock(*(np.require(array, requirements="W") for array in self))


BlockT = TypeVar("BlockT", Block, RawBlock)


def cast_to_block(block: RawBlock) -> Block:
    """Return `block` unchanged, typed as a `Block`. It has that interface, but a NamedTuple cannot inherit fields."""
    return cast(Block, block)


def find_numeric_features(schema: Schema) -> Array:
    """Return the indices of the features that are not categorical, which are the columns of `raw_values`."""
    return np.flatnonzero(schema.column_types[schema.feature_columns] != ColumnType.CATEGORY)


def extract_raw_values(schema: Schema, numeric_values: Array) -> Array:
    """Return the raw values in a dense batch's `numeric_values`. They are a copy, never the user's array."""
    columns = schema.feature_columns[find_numeric_features(schema)]
    if len(columns) != schema.n_columns:
        numeric_values = numeric_values[:, columns]
    return np.array(numeric_values, np.float64, order="C")


class BinnedTable(Protocol):
    """A binned table in local memory, in a store or on workers."""

    @property
    def schema(self) -> Schema: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def block_rows(self) -> int: ...

    @property
    def n_entries(self) -> int | None:
        """The number of stored entries of a sparse table, or None for a dense table."""

    def read_block(self, index: int) -> Block:
        """Return the block that starts at row `index * block_rows`: a `RawBlock` if the table keeps raw values."""


def count_blocks(table: BinnedTable) -> int:
    """Return the number of blocks, including a shorter last one."""
    return (table.n_rows + table.block_rows - 1) // table.block_rows


class InMemoryTable:
    """A `BinnedTable` whose blocks are slices of one block with all rows."""

    block_rows = _IN_MEMORY_BLOCK_ROWS

    def __init__(self, schema: Schema, full_block: Block) -> None:
        self.schema = schema
        self.full_block = full_block
        self.n_rows = full_block.n_rows
        self.n_entries: int | None = full_block.X_binned.nnz if scipy.sparse.issparse(full_block.X_binned) else None

    def read_block(self, index: int) -> Block:
        """Return the block that starts at row `index * block_rows`."""
        return self.full_block.slice_rows(index * self.block_rows, (index + 1) * self.block_rows)


class ArrayLayout(NamedTuple):
    """The shape and dtype of one array of a block."""

    shape: tuple[int, ...]
    dtype: np.dtype


def get_block_layout(schema: Schema, n_rows: int, keeps_raw: bool = False) -> dict[str, ArrayLayout]:
    """Return the layout of each field of a dense block, in field order. The keys are the array names in a store."""
    float_dtype = np.dtype(np.float64)
    layouts = {"codes": ArrayLayout((n_rows, schema.n_features), schema.bin_dtype)}
    if schema.target.classes is None:
        layouts["target"] = ArrayLayout((n_rows, schema.target.n_targets), float_dtype)
    else:
        layouts["target"] = ArrayLayout((n_rows,), np.dtype(np.uint16))
    layouts["weights"] = ArrayLayout((n_rows if schema.weights else 0,), float_dtype)
    if keeps_raw:
        layouts["numbers"] = ArrayLayout((n_rows, len(find_numeric_features(schema))), float_dtype)
    return layouts


def allocate_block(schema: Schema, n_rows: int, keeps_raw: bool = False) -> Block:
    """Return an uninitialized dense block, which is a `RawBlock` if `keeps_raw` is true."""
    arrays = [np.empty(shape, dtype) for shape, dtype in get_block_layout(schema, n_rows, keeps_raw).values()]
    return cast_to_block(RawBlock(*arrays)) if keeps_raw else Block(*arrays)


def copy_blocks_into(destination: Sequence[Array], first_row: int, blocks: Iterable[Sequence[Array]]) -> None:
    """Copy consecutive dense blocks into the arrays of `destination`, from `first_row`. Empty arrays are skipped."""
    for block in blocks:
        for destination_array, array in zip(destination, block, strict=True):
            if len(array):
                destination_array[first_row : first_row + len(array)] = array
        first_row += len(block[0])


def concatenate_blocks(blocks: Sequence[BlockT]) -> BlockT:
    """Join one or more blocks by rows. A single block is returned without a copy."""
    if len(blocks) == 1:
        return blocks[0]
    matrices, *other_fields = zip(*blocks, strict=True)
    block_type = type(blocks[0])
    return block_type(concatenate_binned(matrices), *map(np.concatenate, other_fields))


def concatenate_binned(matrices: Sequence[BinnedMatrix]) -> BinnedMatrix:
    """Join matrices by rows. They must be all dense or all sparse."""
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    return scipy.sparse.vstack(matrices, "csr")


def read_all_blocks(table: BinnedTable) -> Block:
    """Return all rows as one block. Dense blocks are copied one at a time, so the table is not in memory twice."""
    blocks = map(table.read_block, range(count_blocks(table)))
    if table.n_entries is not None:
        return concatenate_blocks(list(blocks))
    first_block = next(blocks)
    full_block = allocate_block(table.schema, table.n_rows, keeps_raw=isinstance(first_block, RawBlock))
    copy_blocks_into(full_block, 0, [first_block])
    copy_blocks_into(full_block, first_block.n_rows, blocks)
    return full_block


def rechunk_blocks(blocks: Iterable[BlockT], block_rows: int) -> Iterator[BlockT]:
    """Yield the same rows in blocks of `block_rows` rows. The last block can be shorter."""
    pending_slices: list[BlockT] = []
    n_pending_rows = 0
    for block in blocks:
        start = 0
        while start < block.n_rows:
            n_slice_rows = min(block_rows - n_pending_rows, block.n_rows - start)
            pending_slices.append(block.slice_rows(start, start + n_slice_rows))
            start += n_slice_rows
            n_pending_rows += n_slice_rows
            if n_pending_rows == block_rows:
                yield concatenate_blocks(pending_slices)
                pending_slices = []
                n_pending_rows = 0
    if pending_slices:
        yield concatenate_blocks(pending_slices)
