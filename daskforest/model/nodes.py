"""Describe a tree in raw values and input columns, for inspection and export. Prediction does not use this.

A *topology* is a result of `compute_topology`.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, MISSING_BIN, MISSING_RIGHT, PAYLOAD_SHIFT, Array, Tree
from daskforest.core.schema import ColumnType, Schema
from daskforest.model.metadata import TreeMetadata
from daskforest.model.trees import compute_node_indices, compute_topology, list_leaf_entries

# scikit-learn's values for a leaf.
_NO_CHILD = -1
_UNDEFINED = -2


class NodeArrays(NamedTuple):
    """The nodes in preorder, with the attribute names of scikit-learn's `tree_`.

    A row goes left if its value is at most `threshold`, which is NaN for a categorical column.
    """

    node_count: int
    n_leaves: int
    max_depth: int
    children_left: Array
    children_right: Array
    feature: Array  # an input column or, from n_columns upward, an oblique split
    threshold: Array
    missing_go_to_left: Array
    weighted_n_node_samples: Array
    value: Array  # class fractions [n_nodes, 1, n_classes], or means or boosting's leaf values [n_nodes, n_targets, 1]


class SplitConditions(NamedTuple):
    """Each split's condition on a raw value.

    A category is compared by its index, and an unknown category as the number of categories. A *membership split*
    tests whether a category is in a list instead.
    """

    columns: Array
    thresholds: Array  # a value that is at most this goes left; NaN for a membership split
    is_strict: Array  # true only with a threshold of minus infinity: even that value goes right
    missing_go_left: Array
    categories_go_left: Array  # the side of the listed categories; all others, and unknown ones, take the other side
    category_offsets: Array  # int64[n_splits + 1]: each split's range in `category_indices`
    category_indices: Array

    def get_category_indices(self, split_index: int) -> list[int]:
        """Return the categories that a membership split lists; empty for any other split."""
        start, stop = self.category_offsets[split_index], self.category_offsets[split_index + 1]
        return self.category_indices[start:stop].tolist()


def build_split_conditions(tree: Tree, schema: Schema) -> SplitConditions:
    """Translate the splits from bin indices to raw values. `schema` is the model's `tree_schema`."""
    features = tree.splits["feature"]
    rules = tree.splits["rule"].astype(np.int64)
    payloads = rules >> PAYLOAD_SHIFT  # the highest bin index that goes left, or the offset of a bitset
    n_bins = schema.n_bins[features]
    columns = schema.feature_columns[features]
    is_categorical = schema.column_types[columns] == ColumnType.CATEGORY
    has_bitset = rules & CATEGORICAL != 0
    bitset_words = np.append(tree.category_sets, np.uint32(0))  # padded, because `take` rejects an empty array

    def is_in_bitset(bin_index: Array | int) -> Array:
        """Test one bit per split. The result is meaningless for a split without a bitset."""
        words = bitset_words.take(payloads + bin_index // BITSET_WORD_BITS, mode="clip")
        return (words >> bin_index % BITSET_WORD_BITS) & 1 != 0

    unknown_go_left = is_in_bitset(n_bins - 1)
    n_bits = np.where(has_bitset, n_bins, 0)
    split_indices, category_indices = _list_bitset_categories(bitset_words, payloads, n_bits, unknown_go_left)
    category_offsets = split_indices.searchsorted(np.arange(len(rules) + 1))
    # The first case that applies gives the threshold. Otherwise it is a bin edge.
    cases: list[tuple[Array, Array | float]] = [
        (np.diff(category_offsets) > 0, np.nan),
        (has_bitset, np.where(unknown_go_left, np.inf, -0.5)),  # the bitset separates only the missing values
        (is_categorical, payloads - 0.5),
        (payloads == 0, -np.inf),
        (payloads > n_bins - 2, np.inf),
    ]
    edges = np.append(schema.bin_edges, np.nan).take(schema.edge_offsets[features] + payloads - 1, mode="clip")
    return SplitConditions(
        columns=columns,
        thresholds=np.select([condition for condition, _ in cases], [threshold for _, threshold in cases], edges),
        is_strict=~is_categorical & (payloads == 0),
        missing_go_left=np.where(has_bitset, is_in_bitset(MISSING_BIN), rules & MISSING_RIGHT == 0),
        categories_go_left=~unknown_go_left,
        category_offsets=category_offsets,
        category_indices=category_indices,
    )


def _list_bitset_categories(
    bitset_words: Array, bitset_offsets: Array, n_bits: Array, is_inverted: Array
) -> tuple[Array, Array]:
    """Return the split and category index of each set bit or, where `is_inverted`, of each clear bit."""
    word_counts = divide_rounding_up(n_bits, BITSET_WORD_BITS)
    split_by_word = np.repeat(np.arange(len(word_counts)), word_counts)
    offset_by_word = np.arange(len(split_by_word)) - (word_counts.cumsum() - word_counts)[split_by_word]
    words = bitset_words[bitset_offsets[split_by_word] + offset_by_word]
    words = np.where(is_inverted[split_by_word], ~words, words)
    nonzero_indices = np.flatnonzero(words)
    bits = np.unpackbits(words[nonzero_indices].astype("<u4").view(np.uint8), bitorder="little")
    row_indices, bit_indices = bits.reshape(-1, BITSET_WORD_BITS).nonzero()
    word_indices = nonzero_indices[row_indices]
    split_indices = split_by_word[word_indices]
    bin_indices = offset_by_word[word_indices] * BITSET_WORD_BITS + bit_indices
    is_known_category = (bin_indices != MISSING_BIN) & (bin_indices < n_bits[split_indices] - 1)
    return split_indices[is_known_category], bin_indices[is_known_category] - 1


def _compute_node_statistics(
    tree: Tree, topology: Array, split_nodes: Array, leaf_nodes: Array, metadata: TreeMetadata
) -> Array:
    """Return int64[n_nodes, 1 + n_outputs]: each node's weight, then its class weights or target sums.

    A node's leaves are consecutive, so its statistics are a difference of prefix sums over the leaves.
    """
    n_outputs, holds_sums = metadata.leaf_format
    n_leaves = len(leaf_nodes)
    leaf_indices, output_indices, statistics = list_leaf_entries(tree, n_outputs, holds_sums)
    prefix_sums = np.zeros((n_leaves + 1, 1 + n_outputs), np.int64)
    prefix_sums[1:, 0] = tree.leaves[:, 0]
    prefix_sums[1 + leaf_indices, 1 + output_indices] = statistics
    prefix_sums = prefix_sums.cumsum(axis=0)
    first_leaves = np.zeros(len(split_nodes) + n_leaves, np.int64)
    first_leaves[leaf_nodes] = np.arange(n_leaves)
    first_leaves[split_nodes] = topology["first_leaf"]
    leaf_stops = first_leaves + 1
    leaf_stops[split_nodes] += topology["size"]
    return prefix_sums[leaf_stops] - prefix_sums[first_leaves]


def build_node_arrays(tree: Tree, metadata: TreeMetadata) -> NodeArrays:
    """Convert a whole tree to scikit-learn's layout, in which inner nodes have values too."""
    schema = metadata.tree_schema
    topology = compute_topology(tree)
    split_nodes, leaf_nodes = compute_node_indices(topology)
    n_nodes = len(split_nodes) + len(leaf_nodes)
    conditions = build_split_conditions(tree, schema)

    def expand_to_nodes(split_values: Array, leaf_value: float) -> Array:
        node_values = np.full(n_nodes, leaf_value, split_values.dtype)
        node_values[split_nodes] = split_values
        return node_values

    is_categorical = schema.column_types[conditions.columns] == ColumnType.CATEGORY
    statistics = _compute_node_statistics(tree, topology, split_nodes, leaf_nodes, metadata)
    means = statistics[:, 1:] / statistics[:, :1]
    # The offsets belong to an additive model as a whole, and not to each of its trees.
    values = np.ldexp(means, -metadata.scale_bits) if metadata.params.is_additive else metadata.compute_margins(means)
    n_left_nodes = 2 * tree.splits["n_left"].astype(np.int64) + 1
    _, holds_sums = metadata.leaf_format
    return NodeArrays(
        node_count=n_nodes,
        n_leaves=len(leaf_nodes),
        max_depth=int(topology["depth"].max(initial=-1)) + 1,
        children_left=expand_to_nodes(split_nodes + 1, _NO_CHILD),
        children_right=expand_to_nodes(split_nodes + 1 + n_left_nodes, _NO_CHILD),
        feature=expand_to_nodes(conditions.columns, _UNDEFINED),
        threshold=expand_to_nodes(np.where(is_categorical, np.nan, conditions.thresholds), _UNDEFINED),
        missing_go_to_left=expand_to_nodes(conditions.missing_go_left, False),
        weighted_n_node_samples=np.ldexp(statistics[:, 0], -metadata.weight_bits),
        value=np.expand_dims(values, 2 if holds_sums else 1),
    )
