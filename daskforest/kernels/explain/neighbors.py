"""Record which leaves a sample of training rows reach, and draw a new row's neighbors from that record.

A regression forest predicts quantiles from the out-of-bag residuals of those neighbors. Leaves are numbered from left
to right, so leaves with close indices tend to share a small subtree. A *leaf entry* is
`leaf index << ROW_INDEX_BITS | row index`, where the row index refers to the sample.
"""

from daskforest.core.dtypes import LEAF_TARGET_MEANS, Array, Tree
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.intrinsics import select_branchless
from daskforest.kernels.predict.traversal import add_leaf_value

ROW_INDEX_BITS = 16


@kernel
def record_leaf_assignments(
    subtree: Tree,
    rows: Array,
    subtree_leaves: Array,
    first_leaf: int,
    prediction_sums: Array,
    prediction_counts: Array,
    leaf_by_row: Array,
) -> None:
    """Record that each `rows[i]` reached leaf `subtree_leaves[i]` of a regression subtree.

    The leaf's value is added to `prediction_sums[row, n_targets]`, and 1 to `prediction_counts[row]`.
    `leaf_by_row[row]` becomes the leaf's index in the whole tree, where the subtree's leaves start at `first_leaf`.
    """
    leaf_value_mode = LEAF_TARGET_MEANS if prediction_sums.shape[1] > 1 else 0
    for index in range(len(rows)):
        row = unsigned(rows[index])
        add_leaf_value(subtree, unsigned(subtree_leaves[index]), leaf_value_mode, prediction_sums, row, 1.0)
        leaf = first_leaf + subtree_leaves[index]
        prediction_counts[row] += 1
        leaf_by_row[row] = leaf


@kernel
def sample_leaf_entries(rows: Array, weights: Array, leaf_by_row: Array, phase: float, out: Array) -> None:
    """Fill `out` with the leaf entries of a systematic sample of `rows`, drawn in proportion to `weights[row]`.

    The draws are at equal intervals of the cumulative weight. `phase`, in (0, 1), is their offset within an interval.
    """
    total_weight = 0.0
    for index in range(len(rows)):
        total_weight += weights[unsigned(rows[index])]
    index = -1
    cumulative_weight = 0.0
    for entry in range(len(out)):
        while index < 0 or (cumulative_weight < (entry + phase) * (total_weight / len(out)) and index < len(rows) - 1):
            index += 1
            cumulative_weight += weights[unsigned(rows[index])]
        out[entry] = leaf_by_row[unsigned(rows[index])] << ROW_INDEX_BITS | rows[index]


@inlined
def _count_below(sorted_values: Array, value: int) -> int:
    """Return how many items of a non-empty array are less than `value`, by branchless binary search."""
    start = 0
    size = len(sorted_values)
    while size > 1:
        half = size >> 1
        start = select_branchless(sorted_values[unsigned(start + half - 1)] < value, start + half, start)
        size -= half
    return start + (sorted_values[unsigned(start)] < value)


@kernel
def sample_neighbors(
    entry_leaves: Array, entry_rows: Array, query_leaves: Array, min_neighbors: int, phase: float, out: Array
) -> None:
    """Fill `out[n_queries, n_draws]` with the sampled rows that are near each query row in one tree.

    Sampled row `entry_rows[i]` reached leaf `entry_leaves[i]`, and those leaves are in ascending order. The draws are
    evenly spaced over the entries of the query's leaf. If these are fewer than `min_neighbors`, the range widens to
    both sides. `phase`, in [0, 1), shifts the draws and selects the side that gets an odd extra entry.
    """
    n_draws = out.shape[1]
    for query in range(len(query_leaves)):
        leaf_start = _count_below(entry_leaves, query_leaves[query])
        leaf_stop = _count_below(entry_leaves, query_leaves[query] + 1)
        size = min(max(leaf_stop - leaf_start, min_neighbors), len(entry_leaves))
        centered_start = (leaf_start + leaf_stop - size + (phase < 0.5)) >> 1
        start = min(max(centered_start, 0), len(entry_leaves) - size)
        for draw in range(n_draws):
            out[query, draw] = entry_rows[unsigned(start + signed((draw + phase) * (size / n_draws)))]
