"""Read a table as `EncodedRows`: bin indices together with the raw values, targets and weights of the same rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.engine.evaluate import encode_true_targets
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.source import Source
from daskforest.readers.table import Matrix, RowRange
from daskforest.store.blocks import BinnedMatrix, concatenate_binned


class EncodedRows(NamedTuple):
    """Rows of a table, not necessarily consecutive. Every field has one entry per row."""

    X_binned: BinnedMatrix
    raw_values: Matrix  # [n_rows, n_columns]: the numeric values before binning
    targets: Array  # the result of `encode_true_targets`, or zeros if the table has no target
    weights: Array  # ones if the table is unweighted
    row_indices: Array  # ascending indices into the table

    @classmethod
    def from_batch(cls, batch: Batch, row_indices: Array, model: TreeEnsemble) -> "EncodedRows":
        """Encode `batch` with the bins and classes of `model`."""
        targets = encode_true_targets(batch.targets, model.metadata) if batch.targets else np.zeros(batch.n_rows, int)
        weights = np.ones(batch.n_rows) if batch.weights is None else batch.weights
        return cls(model.encoder.encode(batch), batch.numeric_values, targets, weights, row_indices)

    @classmethod
    def concatenate(cls, batches: Sequence["EncodedRows"]) -> "EncodedRows":
        """Join one or more batches, field by field."""
        return cls(*(concatenate_binned(field_values) for field_values in zip(*batches, strict=True)))

    @property
    def n_rows(self) -> int:
        return len(self.row_indices)

    def get_raw_column(self, column: int) -> Array:
        """Return the raw values of `column` as a dense float64[n_rows]."""
        values = self.raw_values[:, [column]]
        if not isinstance(values, np.ndarray):
            values = values.toarray()
        return values[:, 0].astype(np.float64)

    def select_rows(self, selection: Array | slice) -> "EncodedRows":
        """Return the rows at `selection`, which indexes these rows and not the table."""
        return EncodedRows(*(array[selection] for array in self))


def read_encoded_rows(
    source: Source, model: TreeEnsemble, row_range: RowRange, batch_rows: int, selected_indices: Array | None
) -> Iterator[EncodedRows]:
    """Yield non-empty batches of the rows in `row_range` that have a positive weight.

    Unless it is None, `selected_indices` restricts the rows to these ascending indices into the table.
    """
    start = row_range[0]
    for batch in source.read(row_range, batch_rows):
        stop = start + batch.n_rows
        if selected_indices is None:
            batch_indices = np.arange(batch.n_rows)
        else:
            batch_indices = get_indices_in_range(selected_indices, start, stop) - start
        if batch.weights is not None:
            batch_indices = batch_indices[batch.weights[batch_indices] > 0]
        if len(batch_indices):
            selected_batch = batch if len(batch_indices) == batch.n_rows else batch.take(batch_indices)
            yield EncodedRows.from_batch(selected_batch, start + batch_indices, model)
        start = stop


def get_indices_in_range(sorted_indices: Array, start: int, stop: int) -> Array:
    """Return a view of the entries of `sorted_indices` that are in [start, stop)."""
    first, end = sorted_indices.searchsorted([start, stop])
    return sorted_indices[first:end]


def iter_tiles(batches: Iterable[EncodedRows], tile_rows: int) -> Iterator[EncodedRows]:
    """Yield the same rows in tiles of at most `tile_rows`, by slicing large batches and joining small ones."""
    pending_slices: list[EncodedRows] = []
    n_pending_rows = 0
    for batch in batches:
        for start in range(0, batch.n_rows, tile_rows):
            batch_slice = batch.select_rows(slice(start, start + tile_rows))
            if n_pending_rows + batch_slice.n_rows > tile_rows:
                yield EncodedRows.concatenate(pending_slices)
                pending_slices = []
                n_pending_rows = 0
            pending_slices.append(batch_slice)
            n_pending_rows += batch_slice.n_rows
    if pending_slices:
        yield EncodedRows.concatenate(pending_slices)
