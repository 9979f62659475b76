"""Keep a shard's rows grouped by the nodes of the tree that is being grown.

A *split record* is int64[3]: a node, and the feature and rule of its split. Record i partitions that node's rows into
nodes 2i + 1 and 2i + 2, so replaying the records in order rebuilds the partition on any shard.
"""

from typing import NamedTuple

from daskforest.core.dtypes import CATEGORICAL, Array, DenseOrSparseView
from daskforest.core.jit import inlined, kernel, noinline, signed, unsigned
from daskforest.kernels.common.hashing import draw_uniform_bits
from daskforest.kernels.common.intrinsics import copy_items
from daskforest.kernels.common.partitioning import get_bin_index, is_routed_left

ROLE_TRAINING, ROLE_HOLDOUT, ROLE_ZERO_WEIGHT = range(3)  # how a row is used
RECORD_NODE, RECORD_FEATURE, RECORD_RULE = range(3)  # the columns of a split record
NO_SUBSAMPLING_THRESHOLD = 2**63 - 1  # selects every training row


class BoostingRowPartition(NamedTuple):
    """A shard's gradient pairs (see `losses`), and the rows of each node."""

    gradient_pairs: Array  # int64[2 * n_rows], in the shard's row order
    row_indices: Array  # uint32[n_rows]: grouped by node, and ascending within each leaf
    partition_buffer: Array  # uint32[n_rows]: temporary storage for the rows of a right child
    node_row_ranges: Array  # int64[n_nodes, 2]: each node's start and stop in `row_indices`


@kernel
def subsample_rows(roles: Array, key: int, threshold: int, first_row: int, row_indices: Array) -> int:
    """Write the training rows whose hash is at most `threshold` to the front of `row_indices`; return their count.

    The other rows fill the rest of `row_indices`, in descending order. The hash depends on `key` and on the row's
    index in the table, where the shard starts at `first_row`.
    """
    front = 0
    back = len(roles) - 1
    for row in range(len(roles)):  # without a branch: write to both ends, and advance only one
        row_indices[unsigned(front)] = row
        row_indices[unsigned(back)] = row
        is_selected = (roles[row] == ROLE_TRAINING) & (
            threshold == NO_SUBSAMPLING_THRESHOLD or draw_uniform_bits(key, first_row + row) <= threshold
        )
        front += is_selected
        back += is_selected - 1
    return front


@noinline
def apply_split_record(
    view: DenseOrSparseView,
    split_records: Array,
    record_index: int,
    category_sets: Array,
    partition: BoostingRowPartition,
) -> None:
    """Partition the rows of one record's node in place, and write the row ranges of its children."""
    node_index = split_records[record_index, RECORD_NODE]
    start, stop = partition.node_row_ranges[node_index, 0], partition.node_row_ranges[node_index, 1]
    feature = split_records[record_index, RECORD_FEATURE]
    rule = split_records[record_index, RECORD_RULE]
    rows = partition.row_indices[start:stop]
    if rule & CATEGORICAL:  # making the flag a constant compiles a specialized loop for each branch
        n_left = _partition_rows(view, feature, rule | CATEGORICAL, category_sets, rows, partition.partition_buffer)
    else:
        n_left = _partition_rows(view, feature, rule & ~CATEGORICAL, category_sets, rows, partition.partition_buffer)
    middle = start + n_left
    left_range = partition.node_row_ranges[2 * record_index + 1]
    right_range = partition.node_row_ranges[2 * record_index + 2]
    left_range[0], left_range[1] = start, middle
    right_range[0], right_range[1] = middle, stop


@kernel
def apply_split_records(
    view: DenseOrSparseView,
    split_records: Array,
    first_record: int,
    category_sets: Array,
    partition: BoostingRowPartition,
) -> None:
    """Apply `split_records[first_record:]` to a `partition` that already reflects the earlier records."""
    for record_index in range(first_record, len(split_records)):
        apply_split_record(view, split_records, record_index, category_sets, partition)


@inlined
def _partition_rows(
    view: DenseOrSparseView, feature: int, rule: int, category_sets: Array, rows: Array, right_buffer: Array
) -> int:
    """Partition `rows` stably, with those that go left first, and return the count of those."""
    n_left = 0
    for index in range(len(rows)):  # without a branch: write to both sides, and advance only one
        row = rows[index]
        rows[unsigned(n_left)] = row
        right_buffer[unsigned(index - n_left)] = row
        n_left += is_routed_left(get_bin_index(view, signed(row), feature), rule, category_sets)
    copy_items(right_buffer, 0, rows, n_left, len(rows) - n_left)
    return n_left


@kernel
def add_leaf_values_to_scores(
    leaves: Array, leaf_nodes: Array, row_indices: Array, node_row_ranges: Array, scores: Array
) -> None:
    """Add each leaf's value to the `scores` of its node's rows, with the same rounding as prediction.

    `leaves` is int64[n_leaves, 2]: the row count, and the leaf value times that count.
    """
    for leaf in range(len(leaves)):
        node_index = leaf_nodes[leaf]
        rows = row_indices[node_row_ranges[node_index, 0] : node_row_ranges[node_index, 1]]
        leaf_value = leaves[leaf, 1] / leaves[leaf, 0]
        for index in range(len(rows)):
            scores[rows[index]] += leaf_value
