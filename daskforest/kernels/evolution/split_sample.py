"""Select the rows that a new split is fitted to, and the side that each of them should take.

Genetic operators never read the table, only a fixed `sample` of it, laid out in tiles (see `routing`). They first
*mark* rows in `row_masks`, a pair of bit masks: the rows to fit, and those of them that should go left. From the
marked rows they draw a *split sample*: row indices with *signed weights*, positive if the row should go left.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, noinline, signed, unsigned
from daskforest.kernels.common.intrinsics import count_trailing_zeros
from daskforest.kernels.common.simd import Vector, count_set_bits, load_vector, pack_mask_bits, store_vector
from daskforest.kernels.evolution.genome import LABEL, SUBTREE_SIZE, draw_integer, get_child_on_path, is_leaf
from daskforest.kernels.evolution.routing import (
    ROWS_PER_WORD,
    TILE_FIRST_WORD,
    TILE_LABEL,
    TILE_N_WORDS,
    WORDS_PER_TILE,
    EvolutionShard,
    load_tile_mask,
    load_valid_mask,
    write_left_masks,
)

N_PROJECTION_BINS = 130  # projections are binned, so that an oblique threshold is chosen like that of any feature
MARKED_ROWS, TARGET_LEFT_ROWS = range(2)  # the first axis of `row_masks`

_ALL_BITS = np.uint64(2**64 - 1)
_NO_CLASS = -1
_MAX_REJECTION_DRAWS = 8


class EvolutionFeatureInfo(NamedTuple):
    """Feature metadata. A *numeric index* numbers the features that oblique splits may use."""

    n_bins: Array  # int64[n_features]
    is_categorical: Array  # bool[n_features]
    feature_to_numeric_index: Array  # int64[n_features]; -1 for a feature that has none
    numeric_to_feature_index: Array  # int64[n_numeric_features]
    centers: Array  # float64[n_numeric_features]
    scales: Array  # float64[n_numeric_features]: approximately one standard deviation
    # float64[n_numeric_features]: a power of ten that makes all sampled values integers, or infinity if none does
    decimal_multipliers: Array


class OperatorWorkspace(NamedTuple):
    """One thread's buffers for the genetic operators."""

    rng_state: Array  # int64[2]: see `genome`
    row_masks: Array  # uint64[2, n_words + WORDS_PER_TILE]
    mask_stack: Array  # uint64[max_nodes + 2, WORDS_PER_TILE]
    row_indices: Array  # int64[n_rows]: the split sample
    signed_weights: Array  # float64[n_rows]: of the split sample
    projections: Array  # float64[n_rows]: of the split sample
    histogram: Array  # float64[max_n_bins, 2]: see `univariate_splits`
    term_indices: Array  # int64[max_terms]: the numeric indices of an oblique split
    direction: Array  # float64[max_terms]: see `oblique_splits`
    normal_equations: Array  # float64[max_terms + 2, max_terms + 2]
    candidate_splits: Array  # int64[2, node_width]: the proposed split, and a temporary one
    subtree_buffer: Array  # int64[max_nodes, node_width]


def create_operator_workspace(
    sample: EvolutionShard, feature_info: EvolutionFeatureInfo, max_terms: int, max_nodes: int, node_width: int
) -> OperatorWorkspace:
    """Allocate a workspace for trees that have at most `max_nodes` nodes at any time during breeding."""
    n_rows = sample.bin_indices.shape[1]
    return OperatorWorkspace(
        rng_state=np.empty(2, np.int64),
        row_masks=np.empty((2, len(sample.valid_mask)), np.uint64),
        mask_stack=np.empty((max_nodes + 2, WORDS_PER_TILE), np.uint64),
        row_indices=np.empty(n_rows, np.int64),
        signed_weights=np.empty(n_rows),
        projections=np.empty(n_rows),
        histogram=np.empty((max(feature_info.n_bins.max(), N_PROJECTION_BINS), 2)),
        term_indices=np.empty(max_terms, np.int64),
        direction=np.empty(max_terms),
        normal_equations=np.empty((max_terms + 2, max_terms + 2)),
        candidate_splits=np.empty((2, node_width), np.int64),
        subtree_buffer=np.empty((max_nodes, node_width), np.int64),
    )


@inlined
def compute_left_mask(node: Array, sample: EvolutionShard, tile: int, mask: Vector, mask_buffer: Array) -> Vector:
    """Return the rows of the tile's `mask` that the node's split sends left. `mask_buffer` is overwritten."""
    first_word = sample.tiles[tile, TILE_FIRST_WORD]
    write_left_masks(node, sample.bin_indices, sample.raw_values, first_word, pack_mask_bits(mask != 0), mask_buffer)
    return mask & load_tile_mask(mask_buffer)


@noinline
def mark_node_rows(tree: Array, node_index: int, sample: EvolutionShard, row_masks: Array, mask_stack: Array) -> None:
    """Mark exactly the sample rows that reach the node."""
    for tile in range(len(sample.tiles)):
        mask = load_valid_mask(sample, tile)
        ancestor = 0
        while ancestor != node_index:
            left_mask = compute_left_mask(tree[ancestor], sample, tile, mask, mask_stack[0])
            child = get_child_on_path(tree, ancestor, node_index)
            mask = left_mask if child == ancestor + 1 else mask ^ left_mask
            ancestor = child
        store_vector(row_masks[MARKED_ROWS], sample.tiles[tile, TILE_FIRST_WORD], mask)


@inlined
def load_marked_rows(marked_rows: Array, sample: EvolutionShard, tile: int) -> Vector:
    """Return the tile's words of `marked_rows`, a mask of the whole sample."""
    mask = load_vector(marked_rows, sample.tiles[tile, TILE_FIRST_WORD], WORDS_PER_TILE)
    return mask & load_valid_mask(sample, tile)


@inlined
def store_marked_rows(marked_rows: Array, sample: EvolutionShard, tile: int, mask_buffer: Array, mask: Vector) -> None:
    """Write the tile's words of `marked_rows`. A full vector store could overwrite words of the next tile."""
    store_vector(mask_buffer, 0, mask)
    for word_index in range(sample.tiles[tile, TILE_N_WORDS]):
        marked_rows[sample.tiles[tile, TILE_FIRST_WORD] + word_index] = mask_buffer[word_index]


@noinline
def mark_split_sensitive_rows(
    tree: Array, node_index: int, sample: EvolutionShard, row_masks: Array, mask_stack: Array
) -> None:
    """Keep only the marked rows that exactly one of the node's subtrees classifies correctly, and target that side."""
    for tile in range(len(sample.tiles)):
        mask = load_marked_rows(row_masks[MARKED_ROWS], sample, tile)
        # In reverse preorder, stack the rows that each subtree classifies correctly. Entry 0 is a temporary buffer.
        top = 0
        for descendant in range(node_index + tree[node_index, SUBTREE_SIZE] - 1, node_index, -1):
            if is_leaf(tree[descendant]):
                top += 1
                is_correct = tree[descendant, LABEL] == sample.tiles[tile, TILE_LABEL]
                store_vector(mask_stack[top], 0, mask if is_correct else mask & 0)
            else:  # start from the right subtree's result, and flip it for differing rows that go left
                top -= 1
                differing = load_tile_mask(mask_stack[top]) ^ load_tile_mask(mask_stack[top + 1])
                left_mask = compute_left_mask(tree[descendant], sample, tile, differing, mask_stack[0])
                store_vector(mask_stack[top], 0, load_tile_mask(mask_stack[top]) ^ left_mask)
        right_correct, left_correct = mask_stack[1], mask_stack[2]
        sensitive = load_tile_mask(right_correct) ^ load_tile_mask(left_correct)
        store_marked_rows(row_masks[MARKED_ROWS], sample, tile, mask_stack[0], sensitive)
        store_vector(row_masks[TARGET_LEFT_ROWS], sample.tiles[tile, TILE_FIRST_WORD], load_tile_mask(left_correct))


@inlined
def _count_marked_rows(marked_rows: Array, sample: EvolutionShard, tile: int) -> int:
    return count_set_bits(load_marked_rows(marked_rows, sample, tile))


@inlined
def _draw_class(marked_rows: Array, sample: EvolutionShard, excluded_class: int, rng_state: Array) -> int:
    """Return the class of a random marked row outside `excluded_class`, or _NO_CLASS, by reservoir sampling."""
    label = _NO_CLASS
    n_seen = 0
    for tile in range(len(sample.tiles)):
        n_marked = _count_marked_rows(marked_rows, sample, tile)
        n_rows = n_marked if sample.tiles[tile, TILE_LABEL] != excluded_class else 0
        n_seen += n_rows
        if n_rows and draw_integer(rng_state, n_seen) < n_rows:
            label = sample.tiles[tile, TILE_LABEL]
    return label


@noinline
def mark_class_contrast(sample: EvolutionShard, row_masks: Array, rng_state: Array) -> bool:
    """Target one random class of the marked rows to the left, and another class or all the others to the right.

    Return False if the marked rows have fewer than two classes.
    """
    right_class = _draw_class(row_masks[MARKED_ROWS], sample, _NO_CLASS, rng_state)
    left_class = _draw_class(row_masks[MARKED_ROWS], sample, right_class, rng_state)
    is_one_vs_rest = draw_integer(rng_state, 2)
    for tile in range(len(sample.tiles)):
        first_word, n_words, label, _ = sample.tiles[tile]
        for word_index in range(first_word, first_word + n_words):
            is_kept = is_one_vs_rest != 0 or label in (right_class, left_class)
            row_masks[MARKED_ROWS, word_index] = row_masks[MARKED_ROWS, word_index] if is_kept else unsigned(0)
            row_masks[TARGET_LEFT_ROWS, word_index] = _ALL_BITS if label == left_class else unsigned(0)
    return left_class >= 0


@noinline
def draw_split_sample(sample: EvolutionShard, workspace: OperatorWorkspace, max_rows: int) -> int:
    """Write a subsample of the marked rows to `workspace.row_indices` and `signed_weights`; return its size.

    It takes every `stride`-th row from a random offset. The stride is a power of two of at most 32, so `max_rows`
    is approximate.
    """
    n_marked = 0
    for tile in range(len(sample.tiles)):
        n_marked += _count_marked_rows(workspace.row_masks[MARKED_ROWS], sample, tile)
    stride = 1
    stride_mask = _ALL_BITS
    while n_marked > max_rows * stride and stride < ROWS_PER_WORD // 2:
        stride *= 2
        periodic_bits = _ALL_BITS // unsigned(2**stride - 1)  # every `stride`-th bit is set
        stride_mask = periodic_bits << unsigned(draw_integer(workspace.rng_state, stride))
    n_rows = 0
    for word_index in range(len(sample.valid_mask) - WORDS_PER_TILE):
        bits = workspace.row_masks[MARKED_ROWS, word_index] & stride_mask
        left_bits = signed(workspace.row_masks[TARGET_LEFT_ROWS, word_index])
        while bits:
            bit = count_trailing_zeros(bits)
            bits = bits & (bits - unsigned(1))
            row = unsigned(word_index * ROWS_PER_WORD + bit)
            sign = 2 * ((left_bits >> bit) & 1) - 1
            workspace.row_indices[unsigned(n_rows)] = row
            workspace.signed_weights[unsigned(n_rows)] = sample.weights[row] * sign
            n_rows += 1
    return n_rows


@inlined
def draw_row_with_sign(signed_weights: Array, sign: int, rng_state: Array) -> int:
    """Return the index of a random entry of `signed_weights` that has `sign` (1 or -1), or -1 if there is none."""
    for _ in range(min(len(signed_weights), _MAX_REJECTION_DRAWS)):
        index = draw_integer(rng_state, len(signed_weights))
        if signed_weights[index] * sign > 0:
            return index
    selected_index = -1  # the sign is rare: use reservoir sampling
    n_seen = 0
    for index in range(len(signed_weights)):
        if signed_weights[index] * sign > 0:
            n_seen += 1
            selected_index = selected_index if draw_integer(rng_state, n_seen) else index
    return selected_index
