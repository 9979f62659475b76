"""Convert binned rows to an `EvolutionShard`: column-major, sorted by class, and padded to whole mask words.

`kernels.evolution.routing` defines masks and tiles.
"""

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.schema import Schema
from daskforest.engine.context import TreeContext
from daskforest.engine.shard_pool import CACHE_LINE_BYTES
from daskforest.kernels.evolution.routing import (
    ROWS_PER_WORD,
    TILE_FIRST_WORD,
    TILE_ROW_WEIGHT,
    WORDS_PER_TILE,
    EvolutionShard,
)
from daskforest.kernels.evolution.rows import gather_columns
from daskforest.model.oblique_splits import find_oblique_candidate_features
from daskforest.model.rotation import to_dense_binned
from daskforest.model.tree_params import TreeParams
from daskforest.store.blocks import Block, RawBlock, cast_to_block, find_numeric_features

_MIN_OBLIQUE_FEATURES = 2
_N_TILE_FIELDS = 4
_NO_COMMON_WEIGHT = 0  # the TILE_ROW_WEIGHT of a tile whose rows differ in weight


def select_oblique_features(schema: Schema, params: TreeParams) -> Array:
    """Return the features that oblique splits may use. If there are none, training needs no raw values."""
    features = find_oblique_candidate_features(schema)
    if params.allows_oblique_splits and len(features) >= _MIN_OBLIQUE_FEATURES:
        return features
    return features[:0]


def compute_fixed_point_weights(context: TreeContext, block: Block | RawBlock) -> Array:
    """Return int64[n_rows]. In an unweighted table every weight is 1."""
    weights = context.weighting.compute_sampling_rates(cast_to_block(block) if isinstance(block, RawBlock) else block)
    return weights.astype(np.int64) if len(weights) else np.ones(block.n_rows, np.int64)


def to_dense_raw_block(context: TreeContext, block: Block | RawBlock) -> RawBlock:
    """Return the rows with dense bin indices and fixed-point weights. A `Block` gets raw values with no columns."""
    raw_values = block.raw_values if isinstance(block, RawBlock) else np.empty((block.n_rows, 0))
    X_binned = to_dense_binned(block.X_binned, context.schema.zero_bin_indices)
    return RawBlock(X_binned, block.target, compute_fixed_point_weights(context, block), raw_values).make_writable()


def build_shard_from_block(context: TreeContext, block: Block | RawBlock) -> EvolutionShard:
    """Build a shard from rows to which `context.prepare_block` has been applied."""
    return build_evolution_shard(context, to_dense_raw_block(context, block))


def build_evolution_shard(context: TreeContext, rows: RawBlock, is_sample: bool = False) -> EvolutionShard:
    """Build a shard from a result of `to_dense_raw_block`, without the rows of zero weight.

    The operators' sample always has weights and uint16 bin indices, so that the operators are compiled only once.
    """
    schema = context.schema
    sorted_rows = np.argsort(rows.target, kind="stable")
    if not rows.weights.all():
        sorted_rows = sorted_rows[rows.weights[sorted_rows] > 0]
    class_sizes = np.bincount(rows.target[sorted_rows])
    padded_rows, is_valid = _pad_classes(sorted_rows, class_sizes)

    weights = rows.weights[padded_rows]
    tiles = _build_tiles(class_sizes)
    tile_starts = ROWS_PER_WORD * tiles[:, TILE_FIRST_WORD]
    min_weights = np.minimum.reduceat(weights, tile_starts)
    max_weights = np.maximum.reduceat(weights, tile_starts)
    tiles[:, TILE_ROW_WEIGHT] = np.where(min_weights == max_weights, min_weights, _NO_COMMON_WEIGHT)
    needs_row_weights = is_sample or (tiles[:, TILE_ROW_WEIGHT] == _NO_COMMON_WEIGHT).any()

    X_binned = rows.X_binned.astype(np.uint16) if is_sample else rows.X_binned
    raw_columns = find_numeric_features(schema).searchsorted(select_oblique_features(schema, context.metadata.params))
    return EvolutionShard(
        bin_indices=_gather_aligned_columns(X_binned, padded_rows, np.arange(schema.n_features)),
        raw_values=_gather_aligned_columns(rows.raw_values, padded_rows, raw_columns),
        weights=weights if needs_row_weights else np.empty(0, np.int64),
        valid_mask=np.packbits(is_valid, bitorder="little").view(np.uint64),
        tiles=tiles,
    )


def _count_mask_words(n_rows: int) -> int:
    return divide_rounding_up(n_rows, ROWS_PER_WORD)


def _pad_classes(sorted_rows: Array, class_sizes: Array) -> tuple[Array, Array]:
    """Pad each class to whole mask words by repeating its first row.

    Return the padded row indices, and which of them are not padding. The second array is one tile longer, so that a
    vector load at the last word stays in bounds.
    """
    sizes = class_sizes[class_sizes > 0].tolist()
    n_padded_rows = ROWS_PER_WORD * sum(map(_count_mask_words, sizes))
    padded_rows = np.empty(n_padded_rows, np.int64)
    is_valid = np.zeros(n_padded_rows + WORDS_PER_TILE * ROWS_PER_WORD, bool)
    source_start = 0
    start = 0
    for size in sizes:
        stop = start + ROWS_PER_WORD * _count_mask_words(size)
        padded_rows[start : start + size] = sorted_rows[source_start : source_start + size]
        padded_rows[start + size : stop] = sorted_rows[source_start]
        is_valid[start : start + size] = True
        source_start += size
        start = stop
    return padded_rows, is_valid


def _build_tiles(class_sizes: Array) -> Array:
    """Return `EvolutionShard.tiles`, without row weights."""
    tiles = []
    class_start = 0  # in mask words
    for label in np.flatnonzero(class_sizes).tolist():
        class_stop = class_start + _count_mask_words(int(class_sizes[label]))
        for tile_start in range(class_start, class_stop, WORDS_PER_TILE):
            tiles.append((tile_start, min(WORDS_PER_TILE, class_stop - tile_start), label, _NO_COMMON_WEIGHT))
        class_start = class_stop
    return np.array(tiles, np.int64).reshape(-1, _N_TILE_FIELDS)


def _gather_aligned_columns(table: Array, rows: Array, columns: Array) -> Array:
    """Return `table[rows][:, columns].T` in memory that starts at a cache line."""
    n_bytes = len(columns) * len(rows) * table.itemsize
    buffer = np.empty(n_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    out = buffer[start : start + n_bytes].view(table.dtype).reshape(len(columns), len(rows))
    if out.size:
        gather_columns(np.ascontiguousarray(table), rows, columns, out)
    return out
