"""Convert the fittest genome to a model's tree.

A last pass over the table computes the leaves with the prediction kernel, so they describe exactly the rows that
prediction sends to them. The pass also records which bins reach each split. In the model, each distinct oblique split
is an extra binary feature that follows the table's features.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import (
    BITSET_WORD_BITS,
    CATEGORICAL,
    MISSING_BIN,
    MISSING_RIGHT,
    PAYLOAD_SHIFT,
    SPLIT_DTYPE,
    Array,
    Tree,
    create_row_major_view,
)
from daskforest.core.schema import Schema
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.kernels.evolution.genome import (
    FEATURE,
    LEAF,
    OBLIQUE,
    PAYLOAD,
    PAYLOAD_LENGTH,
    RULE,
    SUBTREE_SIZE,
    THRESHOLD,
)
from daskforest.learners.evolution.shard_layout import to_dense_raw_block
from daskforest.model.oblique_splits import ObliqueSplits
from daskforest.model.tree_ensemble import find_leaf_indices
from daskforest.model.trees import compute_topology
from daskforest.store.blocks import RawBlock, find_numeric_features

_OBLIQUE_LEFT_BIN = 1  # the bin of an oblique feature whose projection is at most the threshold


class FinalizedTree(NamedTuple):
    """An evolved tree in the model's layout."""

    tree: Tree
    oblique_splits: ObliqueSplits | None
    splits_with_missing: list[int]  # the splits that a training row reached with a missing value


class _RoutingSummary(NamedTuple):
    """Where a set of rows goes in the tree."""

    leaf_class_weights: Array  # int64[n_leaves, n_classes]
    # For each split, a boolean array of the bins that reach it. A numeric split has two: missing and not missing.
    observed_bins: list[Array]

    def merge(self, other: "_RoutingSummary") -> "_RoutingSummary":
        observed_bins = list(map(np.logical_or, self.observed_bins, other.observed_bins))
        return _RoutingSummary(self.leaf_class_weights + other.leaf_class_weights, observed_bins)


def finalize_evolved_tree(genome: Array, numeric_columns: Array, scan: TableScan, batch_rows: int) -> FinalizedTree:
    """Decode `genome`, and compute its leaves by routing the table in batches of `batch_rows`.

    `numeric_columns` has the input column of each numeric index in the genome's oblique terms.
    """
    tree, oblique_splits = _decode_genome(genome, numeric_columns, scan.context.schema)
    total: _RoutingSummary | None = None

    def add_summary(summary: _RoutingSummary) -> None:
        nonlocal total
        total = summary if total is None else total.merge(summary)

    n_tasks = scan.runner.count_live_threads()
    tasks = scan.create_tasks(
        _summarize_routing, n_tasks, tree=tree, oblique_splits=oblique_splits, batch_rows=batch_rows
    )
    scan.runner.stream_results(tasks, add_summary)
    assert total is not None

    leaves, mixtures = _encode_leaves(total.leaf_class_weights)
    tree = tree._replace(leaves=leaves, mixtures=mixtures)
    _route_unobserved_bins(tree, total.observed_bins)
    splits_with_missing = [index for index, is_observed in enumerate(total.observed_bins) if is_observed[MISSING_BIN]]
    return FinalizedTree(tree, oblique_splits, splits_with_missing)


def _decode_genome(genome: Array, numeric_columns: Array, schema: Schema) -> tuple[Tree, ObliqueSplits | None]:
    """Return the tree, with placeholders for leaves, and its oblique splits if it has any."""
    split_nodes = np.flatnonzero(genome[:, FEATURE] != LEAF)
    splits = np.empty(len(split_nodes), SPLIT_DTYPE)
    category_sets: list[int] = []
    oblique_indices: dict[tuple[int, ...], int] = {}  # by the split's threshold followed by its payload
    for split_index, node_index in enumerate(split_nodes):
        node = genome[node_index]
        feature, rule = node[FEATURE], node[RULE]
        payload = node[PAYLOAD : PAYLOAD + node[PAYLOAD_LENGTH]].tolist()
        if feature == OBLIQUE:
            oblique_index = oblique_indices.setdefault((node[THRESHOLD], *payload), len(oblique_indices))
            feature = schema.n_features + oblique_index
            rule |= _OBLIQUE_LEFT_BIN << PAYLOAD_SHIFT
        elif rule & CATEGORICAL:
            rule |= len(category_sets) << PAYLOAD_SHIFT
            category_sets += payload
        n_left_splits = genome[node_index + 1, SUBTREE_SIZE] // 2
        splits[split_index] = feature, n_left_splits, rule

    leaves = np.ones((len(splits) + 1, 2), np.int64)
    tree = Tree(splits, leaves, np.empty((0, 2), np.int64), np.array(category_sets, np.uint32))
    if not oblique_indices:
        return tree, None
    return tree, _decode_oblique_splits(list(oblique_indices), numeric_columns)


def _decode_oblique_splits(encoded_splits: list[tuple[int, ...]], numeric_columns: Array) -> ObliqueSplits:
    """Each encoded split is a threshold and then (numeric index, coefficient) pairs, with floats as bit patterns."""
    threshold_bits = np.array([encoded[0] for encoded in encoded_splits], np.int64)
    terms = [np.array(encoded[1:], np.int64).reshape(-1, 2) for encoded in encoded_splits]
    term_offsets = np.cumsum([0, *map(len, terms)])
    numeric_indices, coefficient_bits = np.concatenate(terms).T.copy()
    columns = numeric_columns[numeric_indices]
    return ObliqueSplits(term_offsets, columns, coefficient_bits.view(np.float64), threshold_bits.view(np.float64))


def _summarize_routing(
    block_range: BlockRange, tree: Tree, oblique_splits: ObliqueSplits | None, batch_rows: int
) -> _RoutingSummary:
    """Route the rows that have weight through `tree`."""
    context = block_range.context
    tree = Tree(*map(np.array, tree))  # arrays from the network can be read-only
    subtrees = compute_topology(tree)
    n_classes = context.metadata.n_outputs
    class_weights = np.zeros((len(tree.leaves), n_classes), np.int64)
    observed_bins = [
        np.zeros(context.schema.n_bins[split["feature"]] if split["rule"] & CATEGORICAL else 2, bool)
        for split in tree.splits
    ]
    for _, block in block_range.read_blocks():
        for start in range(0, block.n_rows, batch_rows):
            batch = to_dense_raw_block(context, block.slice_rows(start, start + batch_rows))
            X_binned = _append_oblique_features(batch, oblique_splits, context.schema)
            rows = np.flatnonzero(batch.weights)
            leaves = find_leaf_indices(tree, create_row_major_view(X_binned, np.empty(0, np.int64)), rows)
            np.add.at(class_weights.reshape(-1), leaves * n_classes + batch.target[rows], batch.weights[rows])
            for is_observed, feature, subtree in zip(observed_bins, tree.splits["feature"], subtrees, strict=True):
                first_leaf = subtree["first_leaf"]
                reaches_split = (leaves >= first_leaf) & (leaves <= first_leaf + subtree["size"])
                is_observed[np.minimum(X_binned[rows[reaches_split], feature], len(is_observed) - 1)] = True
    return _RoutingSummary(class_weights, observed_bins)


def _append_oblique_features(batch: RawBlock, oblique_splits: ObliqueSplits | None, schema: Schema) -> Array:
    """Return the batch's bin indices, C-contiguous, with one more column for each oblique split."""
    X_binned = batch.X_binned
    if oblique_splits is not None:
        raw_columns = schema.feature_columns[find_numeric_features(schema)]
        used_values = batch.raw_values.take(raw_columns.searchsorted(oblique_splits.used_columns), axis=1)
        X_binned = np.hstack([X_binned, oblique_splits.compute_bin_indices(used_values, X_binned.dtype)])
    return np.ascontiguousarray(X_binned)


def _encode_leaves(class_weights: Array) -> tuple[Array, Array]:
    """Return `Tree.leaves` and `Tree.mixtures` for int64[n_leaves, n_classes]."""
    n_leaf_classes = np.count_nonzero(class_weights, axis=1)
    is_mixed = n_leaf_classes > 1
    n_mixtures = np.where(is_mixed, n_leaf_classes, 0)
    mixture_offsets = n_mixtures.cumsum() - n_mixtures
    contents = np.where(is_mixed, ~mixture_offsets, class_weights.argmax(axis=1))
    leaf_indices, class_indices = np.nonzero(np.where(is_mixed[:, None], class_weights, 0))
    leaves = np.column_stack([class_weights.sum(axis=1), contents])
    mixtures = np.column_stack([class_indices, class_weights[leaf_indices, class_indices]])
    return leaves, mixtures


def _route_unobserved_bins(tree: Tree, observed_bins: list[Array]) -> None:
    """Send categories and missing values that never reached a split to its heavier child. Modify `tree` in place.

    They do not affect the fitness, so evolution left their side random.
    """
    cumulative_weights = np.append(0, tree.leaves[:, 0].cumsum())
    for split, subtree, is_observed in zip(tree.splits, compute_topology(tree), observed_bins, strict=True):
        first_leaf = subtree["first_leaf"]
        first_right_leaf = first_leaf + split["n_left"] + 1
        stop_leaf = first_leaf + subtree["size"] + 1
        left_weight = cumulative_weights[first_right_leaf] - cumulative_weights[first_leaf]
        right_weight = cumulative_weights[stop_leaf] - cumulative_weights[first_right_leaf]
        goes_left = left_weight >= right_weight
        rule = int(split["rule"])
        if rule & CATEGORICAL:
            is_unobserved = np.pad(~is_observed, (0, -len(is_observed) % BITSET_WORD_BITS))
            unobserved_bitset = np.packbits(is_unobserved, bitorder="little").view("<u4")
            offset = rule >> PAYLOAD_SHIFT
            left_bitset = tree.category_sets[offset : offset + len(unobserved_bitset)]
            if goes_left:
                left_bitset |= unobserved_bitset
            else:
                left_bitset &= ~unobserved_bitset
        elif not is_observed[MISSING_BIN]:
            split["rule"] = rule & ~MISSING_RIGHT if goes_left else rule | MISSING_RIGHT
