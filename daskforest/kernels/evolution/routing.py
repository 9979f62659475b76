"""Route rows through packed trees (see `genome`) as bit masks, and count the classes in the stale leaves.

A *mask* has one bit for each row, in uint64 words. Rows are sorted by class, and each class is padded to whole words
and divided into *tiles* of up to 32 words. A tile's mask is one SIMD vector, and its count of set bits is a class
count. A split's *left mask* has the bits of the rows that it sends left.

Related trees have most splits in common. One *canonical node* represents all the nodes that have an equal split, so
that its left mask is computed once.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, MISSING_RIGHT, PAYLOAD_SHIFT, Array
from daskforest.core.jit import inlined, kernel, noinline, signed, unsigned
from daskforest.kernels.common.hashing import draw_uniform_bits, mix_key
from daskforest.kernels.common.intrinsics import bits_to_float, count_trailing_zeros
from daskforest.kernels.common.partitioning import is_routed_left
from daskforest.kernels.common.simd import (
    Vector,
    count_set_bits,
    create_lane_indices,
    load_vector,
    pack_mask_bits,
    store_vector,
    where,
    widen_vector,
)
from daskforest.kernels.evolution.genome import (
    FEATURE,
    IS_STALE,
    OBLIQUE,
    PAYLOAD,
    PAYLOAD_LENGTH,
    RULE,
    SUBTREE_SIZE,
    THRESHOLD,
    has_same_split,
    is_leaf,
)

ROWS_PER_WORD = 64
WORDS_PER_TILE = 32  # a tile's raw values of a few features fit in the L1 cache

# The columns of `EvolutionShard.tiles`. TILE_ROW_WEIGHT is the weight of every row, or 0 if the weights differ.
TILE_FIRST_WORD, TILE_N_WORDS, TILE_LABEL, TILE_ROW_WEIGHT = range(4)

_HALF_WORD_ROWS = ROWS_PER_WORD // 2
_UNCHANGED = -1  # in `canonical_nodes`: the subtree has no stale node
_EMPTY_SLOT = -1  # in `split_hash_table`


class EvolutionShard(NamedTuple):
    """Rows in column-major order, sorted by class. `n_rows` includes the padding."""

    bin_indices: Array  # [n_features, n_rows]
    raw_values: Array  # float64[n_numeric_features, n_rows]: the features that oblique splits may use
    weights: Array  # int64[n_rows]; may be empty if every tile has a TILE_ROW_WEIGHT
    valid_mask: Array  # uint64[n_words + WORDS_PER_TILE]: the rows that are not padding
    tiles: Array  # int64[n_tiles, 4]


class RoutingWorkspace(NamedTuple):
    """Buffers for routing one tile through packed trees."""

    canonical_nodes: Array  # int64[n_nodes]: each node's canonical node, or _UNCHANGED
    split_hash_table: Array  # int64[2 * n_nodes]: canonical nodes by the hash of their split, with linear probing
    left_masks: Array  # uint64[n_nodes, WORDS_PER_TILE], by canonical node
    computed_word_masks: Array  # uint64[n_nodes]: one bit for each word of `left_masks` that is computed
    mask_stack: Array  # uint64[n_nodes + 1, WORDS_PER_TILE]: the rows of the nodes that are still to be visited


def create_routing_workspace(n_nodes: int) -> RoutingWorkspace:
    """Allocate a workspace for packed trees with `n_nodes` nodes in total."""
    indices = np.empty(3 * n_nodes, np.int64)
    masks = np.empty((2 * n_nodes + 1, WORDS_PER_TILE), np.uint64)
    return RoutingWorkspace(
        canonical_nodes=indices[:n_nodes],
        split_hash_table=indices[n_nodes:],
        left_masks=masks[:n_nodes],
        computed_word_masks=np.empty(n_nodes, np.uint64),
        mask_stack=masks[n_nodes:],
    )


@inlined
def load_tile_mask(mask: Array) -> Vector:
    """Load `mask`, uint64[WORDS_PER_TILE], as a vector."""
    return load_vector(mask, 0, WORDS_PER_TILE)


@inlined
def load_valid_mask(shard: EvolutionShard, tile: int) -> Vector:
    """Return the mask of all the tile's rows. Padding and words beyond the tile's end are zero."""
    is_in_tile = create_lane_indices(np.int64, WORDS_PER_TILE) < shard.tiles[tile, TILE_N_WORDS]
    return where(is_in_tile, load_vector(shard.valid_mask, shard.tiles[tile, TILE_FIRST_WORD], WORDS_PER_TILE), 0)


@inlined
def _compute_oblique_left_bits(node: Array, raw_values: Array, first_row: int) -> int:
    """Return the left mask of 32 rows. Terms are summed in order, as in `kernels.predict.oblique_splits`."""
    values = load_vector(raw_values[unsigned(node[PAYLOAD])], first_row, _HALF_WORD_ROWS)
    projections = values * bits_to_float(node[PAYLOAD + 1])
    for column in range(PAYLOAD + 2, PAYLOAD + node[PAYLOAD_LENGTH], 2):
        values = load_vector(raw_values[unsigned(node[unsigned(column)])], first_row, _HALF_WORD_ROWS)
        projections += values * bits_to_float(node[unsigned(column + 1)])
    # Both comparisons are false for NaN, so the choice of comparison decides the side of missing values.
    if node[RULE] & MISSING_RIGHT:
        return pack_mask_bits(bits_to_float(node[THRESHOLD]) >= projections)
    return pack_mask_bits(projections > bits_to_float(node[THRESHOLD])) ^ unsigned(2**_HALF_WORD_ROWS - 1)


@inlined
def _compute_categorical_left_bits(node: Array, bin_indices: Array, first_row: int) -> int:
    """Return the left mask of 64 rows, given the `bin_indices` of the node's feature."""
    if node[PAYLOAD_LENGTH] == 1:  # a bitset of one word is tested for all rows at once
        shifts = widen_vector(load_vector(bin_indices, first_row, ROWS_PER_WORD), np.uint32) & (BITSET_WORD_BITS - 1)
        return pack_mask_bits(((node[PAYLOAD] >> shifts) & 1) != 0)
    bits = unsigned(0)
    for offset in range(ROWS_PER_WORD):
        goes_left = is_routed_left(signed(bin_indices[unsigned(first_row + offset)]), CATEGORICAL, node[PAYLOAD:])
        bits |= unsigned(goes_left) << unsigned(offset)
    return bits


@noinline
def write_left_masks(
    node: Array, bin_indices: Array, raw_values: Array, first_word: int, requested_words: int, out: Array
) -> None:
    """Write the node's left mask for the tile that starts at `first_word` to `out`, uint64[WORDS_PER_TILE].

    Word i is computed only if bit i of `requested_words` is set. The other words of `out` are unchanged.
    """
    feature, rule = node[FEATURE], node[RULE]
    feature_bins = bin_indices[max(feature, 0)]
    missing_right = rule & MISSING_RIGHT
    while requested_words:
        word_index = count_trailing_zeros(requested_words)
        first_row = (first_word + word_index) * ROWS_PER_WORD
        requested_words = requested_words & (requested_words - unsigned(1))  # clear the lowest set bit
        if feature == OBLIQUE:
            low_bits = _compute_oblique_left_bits(node, raw_values, first_row)
            high_bits = _compute_oblique_left_bits(node, raw_values, first_row + _HALF_WORD_ROWS)
            bits = low_bits | (high_bits << unsigned(_HALF_WORD_ROWS))
        elif rule & CATEGORICAL:
            bits = _compute_categorical_left_bits(node, feature_bins, first_row)
        else:  # as in `is_routed_left`, subtracting 1 wraps the missing bin around to the largest unsigned value
            threshold = (rule >> PAYLOAD_SHIFT) - missing_right
            bits = pack_mask_bits(threshold >= load_vector(feature_bins, first_row, ROWS_PER_WORD) - missing_right)
        out[unsigned(word_index)] = bits


@inlined
def _find_canonical_nodes(packed_trees: Array, canonical_nodes: Array, hash_table: Array) -> None:
    """Fill `canonical_nodes`. A stale leaf is canonical for itself."""
    hash_table[:] = _EMPTY_SLOT
    next_stale_node = len(packed_trees)
    for node_index in range(len(packed_trees) - 1, -1, -1):
        node = packed_trees[node_index]
        next_stale_node = node_index if node[IS_STALE] else next_stale_node
        has_stale_node = next_stale_node < node_index + node[SUBTREE_SIZE]
        canonical_nodes[node_index] = node_index if has_stale_node else _UNCHANGED
        if canonical_nodes[node_index] == _UNCHANGED or is_leaf(node):
            continue
        key = 0
        for column in range(FEATURE, PAYLOAD + node[PAYLOAD_LENGTH]):
            key = mix_key(key, node[column])
        slot = draw_uniform_bits(key, 0) % len(hash_table)
        while hash_table[slot] != _EMPTY_SLOT and not has_same_split(node, packed_trees[hash_table[slot]]):
            slot = (slot + 1) % len(hash_table)
        if hash_table[slot] == _EMPTY_SLOT:
            hash_table[slot] = node_index
        canonical_nodes[node_index] = hash_table[slot]


@inlined
def _sum_row_weights(mask: Array, shard: EvolutionShard, tile: int) -> int:
    if shard.tiles[tile, TILE_ROW_WEIGHT]:
        return count_set_bits(load_tile_mask(mask)) * shard.tiles[tile, TILE_ROW_WEIGHT]
    weight_sum = 0
    for word_index in range(shard.tiles[tile, TILE_N_WORDS]):
        bits = mask[word_index]
        weights = shard.weights[(shard.tiles[tile, TILE_FIRST_WORD] + word_index) * ROWS_PER_WORD :]
        while bits:
            weight_sum += weights[unsigned(count_trailing_zeros(bits))]
            bits = bits & (bits - unsigned(1))
    return weight_sum


@kernel
def accumulate_stale_leaf_counts(
    packed_trees: Array, shard: EvolutionShard, workspace: RoutingWorkspace, counts: Array
) -> None:
    """Add the weights of the shard's rows to `counts`, int64[n_nodes, n_classes], for the stale leaves.

    Subtrees without a stale node are skipped. A split is evaluated only on the words that hold rows of its node.
    """
    canonical_nodes, hash_table, left_masks, computed_words, mask_stack = workspace
    _find_canonical_nodes(packed_trees, canonical_nodes, hash_table)
    for tile in range(len(shard.tiles)):
        computed_words[:] = 0
        node_index = 0
        stack_size = 0
        while node_index < len(packed_trees):
            node = packed_trees[unsigned(node_index)]
            canonical_node = canonical_nodes[unsigned(node_index)]
            if not stack_size:  # the root of the next tree
                store_vector(mask_stack[0], 0, load_valid_mask(shard, tile))
                stack_size = 1
            mask = mask_stack[unsigned(stack_size - 1)]
            occupied_words = unsigned(0) if canonical_node == _UNCHANGED else pack_mask_bits(load_tile_mask(mask) != 0)
            if not occupied_words or is_leaf(node):
                if occupied_words:
                    label = unsigned(shard.tiles[tile, TILE_LABEL])
                    counts[unsigned(node_index), label] += _sum_row_weights(mask, shard, tile)
                node_index += node[SUBTREE_SIZE]
                stack_size -= 1
                continue

            cache_index = unsigned(canonical_node)
            requested_words = occupied_words & ~computed_words[cache_index]
            if requested_words:
                first_word = shard.tiles[tile, TILE_FIRST_WORD]
                write_left_masks(
                    node, shard.bin_indices, shard.raw_values, first_word, requested_words, left_masks[cache_index]
                )
                computed_words[cache_index] |= occupied_words
            # The right child's rows replace the node's, and the left child's are pushed on top.
            left_mask = load_tile_mask(mask) & load_tile_mask(left_masks[cache_index])
            store_vector(mask_stack[unsigned(stack_size)], 0, left_mask)
            store_vector(mask, 0, load_tile_mask(mask) ^ left_mask)
            node_index += 1
            stack_size += 1
