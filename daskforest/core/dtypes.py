"""The dtypes, bit layouts, sentinels and tuples of arrays that kernels share with the layers above.

- A *bin index* is a binned feature value. Index 0 means missing; numeric bins and categories count from 1.
- A *packed sample* is one row of a bootstrap sample in an int64. From the low bits up, it holds the row's index, its
  class label and its *sample count*: how often the row was drawn or, without a bootstrap, its weight in fixed point.
- A node's *statistics* are its weight per class or, for squared error, its weight and then the sum of each target.
- A split's *rule* is `payload << PAYLOAD_SHIFT | flags`. For a numeric split, the payload is the highest bin index
  that goes left. For a categorical split, it is the offset in the tree's `category_sets` of the bitset of the
  categories that go left.
"""

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray

MISSING_BIN = 0
MAX_BINS = 65_535  # together with MISSING_BIN, this fills a uint16

# The fields of a packed sample.
LABEL_SHIFT = 28
COUNT_SHIFT = 41
ROW_MASK = (1 << LABEL_SHIFT) - 1
LABEL_MASK = (1 << (COUNT_SHIFT - LABEL_SHIFT)) - 1
COUNT_BITS = 64 - COUNT_SHIFT
MAX_LOCAL_ROWS = ROW_MASK
MAX_CLASSES = LABEL_MASK

# Split criteria, and their names in the `criterion` parameter.
GINI, ENTROPY, SQUARED_ERROR = range(3)
CRITERIA = {
    "gini": GINI,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "squared_error": SQUARED_ERROR,
    "friedman_mse": SQUARED_ERROR,
}

# A tree's *leaf output* says what its leaves predict: one of these two or, if 0 or more, one value for that output.
LEAF_CLASS_FRACTIONS = -2
LEAF_TARGET_MEANS = -1

# The flags and the payload of a rule.
MISSING_RIGHT = 1
CATEGORICAL = 2
PAYLOAD_SHIFT = 2

BITSET_WORD_BITS = 32

# The limits of one tree.
MAX_SPLITS = 2**31 - 1
MAX_BITSET_WORDS = 2**30 - 1

# `n_left` counts the splits in the left subtree. It is the only link, so subtrees can be joined by concatenation.
SPLIT_DTYPE = np.dtype([("feature", "<u4"), ("n_left", "<u4"), ("rule", "<u4")], align=True)


class Tree(NamedTuple):
    """One tree, or several concatenated. docs/formats.md describes each array."""

    splits: Array  # SPLIT_DTYPE[n_splits], in preorder
    # int64[n_splits + 1, 2], left to right: the weight, then the target sum, the class or `~offset` in `mixtures`
    leaves: Array
    mixtures: Array  # int64[n, 2]: (class, weight) or (target, sum), for leaves with several classes or targets
    category_sets: Array  # uint32: the concatenated bitsets of the categorical splits


class SplitConfig(NamedTuple):
    """Everything that determines a node's split, except for the node's rows and random key."""

    criterion: int
    n_statistics: int
    max_features: int
    features_per_row: float  # a node evaluates at most this many features for each of its rows
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    row_weight: float  # the weight that carries as much evidence as one row
    min_weight_fraction: float  # the minimum weight of a leaf, as a fraction of the tree's weight
    is_random: bool  # each candidate feature offers one random split, as in extremely randomized trees
    min_impurity_decrease: float  # per unit of the tree's weight, in the units of the fixed-point targets
    has_categories: bool
    max_n_bins: int
    n_bins: Array  # int64[n_features], including the missing bin
    is_categorical: Array  # bool[n_features]
    # The last two arrays are empty unless `is_random`.
    bin_values: Array  # float64: an ascending typical value for each bin of the features that have many, concatenated
    bin_value_starts: Array  # int64[n_features + 1]: each feature's offset in `bin_values`


class DenseView(NamedTuple):
    """Binned rows in either memory order, indexed as `bin_indices[row * row_stride + feature * feature_stride]`."""

    bin_indices: Array  # uint8 or uint16, flat
    row_stride: int
    feature_stride: int
    targets: Array  # int64[n_rows, n_targets], flat, in fixed point; empty for classification


class SparseView(NamedTuple):
    """Binned rows in CSR form, without the entries that fall in the bin of the value zero."""

    row_starts: Array  # int64[n_rows + 1]
    features: Array  # uint32, ascending within a row, followed by SPARSE_PADDING unused entries
    bin_indices: Array  # by entry
    zero_bins: Array  # by feature: the bin index of the value zero
    targets: Array  # as in DenseView
    # The same entries in CSC form, or three empty arrays.
    column_starts: Array  # int64[n_features + 1]
    column_rows: Array  # uint32
    column_bin_indices: Array


SPARSE_PADDING = 16  # lets a vector load read beyond the last entry

# A DenseView or a SparseView. Numba compiles a kernel separately for each and resolves the fields at that time.
DenseOrSparseView = Any


def create_row_major_view(X_binned: Array, targets: Array) -> DenseView:
    """Return a view of the C-contiguous matrix `X_binned`, without copying it."""
    return DenseView(X_binned.reshape(-1), X_binned.shape[1], 1, targets)


def allocate_tree(n_splits: int, n_leaves: int, n_mixtures: int, n_bitset_words: int) -> Tree:
    """Return a tree whose arrays have these lengths and are uninitialized."""
    return Tree(
        splits=np.empty(n_splits, SPLIT_DTYPE),
        leaves=np.empty((n_leaves, 2), np.int64),
        mixtures=np.empty((n_mixtures, 2), np.int64),
        category_sets=np.empty(n_bitset_words, np.uint32),
    )
