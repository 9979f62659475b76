"""Find the best split of an in-memory node of a sparse table, at a cost proportional to its stored entries.

The split is the one that the dense table would give. An *entry* is a stored bin index; a row without an entry for a
feature is in that feature's *zero bin*. So a histogram is built from the entries of the node's rows, and the zero bin
gets the rest of the node's statistics. A *sample* is a row of the node, packed into an int64.

Candidate features are taken in the order of the node's random permutation, in one of two ways:

- By column. A large node draws features from the permutation, and scans their columns.
- By row. In a small node most drawn features would have no entries. So it inverts the permutation for the features
  that its rows hold, and sorts the entries that fall in a *window*, a range of permutation positions.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import SPARSE_PADDING, Array, SparseView, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import split_search
from daskforest.kernels.common.bootstrap import get_sample_row
from daskforest.kernels.common.hashing import (
    PERMUTATION_BATCH_SIZE,
    compute_permutation_bits,
    draw_feature_permutation,
    invert_feature_permutation,
)
from daskforest.kernels.common.intrinsics import count_trailing_zeros
from daskforest.kernels.common.node import NodeSummary, count_candidate_features
from daskforest.kernels.common.simd import load_vector, pack_mask_bits, store_vector
from daskforest.kernels.common.sorting import RadixSortBuffers, allocate_sort_buffers, sort_keys
from daskforest.kernels.common.split_search import SplitCandidate
from daskforest.kernels.forest import histogram
from daskforest.kernels.forest.workspace import SubtreeWorkspace

# These estimates choose the method and the window size. They affect the speed, and never the split.
_FEATURE_DRAW_COST = 12  # of drawing a feature and locating its column, in entries read
_ENTRIES_PER_FEATURE_EXPONENT = 0.35  # a feature that varies in a node has about n_rows**0.35 entries in it
_WINDOW_MARGIN = 1.25  # over the size at which a window is expected to hold the remaining candidates

# A sort key is `position in the window << _POSITION_SHIFT | index in window_entries`.
_POSITION_SHIFT = 32
_INDEX_MASK = (1 << _POSITION_SHIFT) - 1


class ColumnEntries(NamedTuple):
    """The entries that a node's rows have for one feature, and the lookup table that selects them from a column."""

    sample_by_row: Array  # int64[n_rows]: each row's sample, or 0 for a row outside the node
    packed_samples: Array  # int64[n_rows + 1]: the sample of each entry
    bin_indices: Array  # int64[n_rows + 1]


class SparseSearchBuffers(NamedTuple):
    """The scratch space of `find_sparse_split`."""

    column_entries: ColumnEntries
    isolating_node_keys: Array  # int64[n_rows]: the key of the last node that scored this row alone against the rest
    sort_buffers: RadixSortBuffers
    window_entries: Array  # int64[n_entries, 2]: an entry's index in the view, and the sample of its row


def allocate_column_entries(n_rows: int) -> ColumnEntries:
    """Return buffers for a view of up to `n_rows` rows, with no row marked as a member of the node."""
    return ColumnEntries(
        sample_by_row=np.zeros(n_rows, np.int64),
        packed_samples=np.empty(n_rows + 1, np.int64),
        bin_indices=np.empty(n_rows + 1, np.int64),
    )


def allocate_sparse_buffers(n_rows: int, n_entries: int) -> SparseSearchBuffers:
    """Return buffers for the worst case, a window with every entry. A search touches only the pages that it fills."""
    return SparseSearchBuffers(
        column_entries=allocate_column_entries(n_rows),
        isolating_node_keys=np.zeros(n_rows, np.int64),
        sort_buffers=allocate_sort_buffers(n_entries),
        window_entries=np.empty((n_entries, 2), np.int64),
    )


@inlined
def set_node_membership(samples: Array, is_member: bool, entries: ColumnEntries) -> None:
    """Mark the samples' rows as the node that `collect_column_entries` selects, or remove those marks."""
    for i in range(len(samples)):
        entries.sample_by_row[get_sample_row(samples[i])] = samples[i] if is_member else 0


@inlined
def collect_column_entries(view: SparseView, feature: int, entries: ColumnEntries) -> int:
    """Write the feature's entries in the marked rows to `entries`, and return their number."""
    start = view.column_starts[unsigned(feature)]
    stop = view.column_starts[unsigned(feature + 1)]
    rows = view.column_rows[start:stop]
    bin_indices = view.column_bin_indices[start:stop]
    n_entries = 0
    for i in range(len(rows)):
        sample = entries.sample_by_row[rows[i]]
        bin_index = bin_indices[i]
        entries.packed_samples[unsigned(n_entries)] = sample
        entries.bin_indices[unsigned(n_entries)] = bin_index
        n_entries += sample != 0  # the next entry overwrites one outside the node, which avoids a branch
    return n_entries


@inlined
def build_sparse_histogram(
    n_entries: int,
    entries: ColumnEntries,
    view: SparseView,
    feature: int,
    node_statistics: Array,
    config: SplitConfig,
    out: Array,
) -> None:
    """Add the node to the feature's histogram `out`: all of it to the zero bin, then move each entry to its bin."""
    zero_offset = view.zero_bins[unsigned(feature)] * config.n_statistics
    for column in range(len(node_statistics)):
        out[unsigned(zero_offset + column)] += node_statistics[column]
    for i in range(n_entries):
        bin_offset = entries.bin_indices[i] * config.n_statistics
        histogram.add_sample(out, bin_offset, entries.packed_samples[i], 1, view, config)
        histogram.add_sample(out, zero_offset, entries.packed_samples[i], -1, view, config)


@inlined
def count_sparse_histogram_rows(
    n_entries: int, entries: ColumnEntries, view: SparseView, feature: int, n_rows: int, out: Array
) -> None:
    """Add the number of the node's `n_rows` distinct rows in each bin of the feature to `out`."""
    out[view.zero_bins[unsigned(feature)]] += n_rows - n_entries
    for i in range(n_entries):
        out[entries.bin_indices[i]] += 1


def find_sparse_split(
    samples: Array,
    _start: int,
    view: SparseView,
    node: NodeSummary,
    permutation_bits: int,
    config: SplitConfig,
    workspace: SubtreeWorkspace[SparseSearchBuffers],
) -> SplitCandidate:
    """Return the best split on the node's candidate features, or the null split. Only kernels can call this.

    The signature is that of `find_dense_split`.
    """
    n_features = len(config.n_bins)
    buffers = workspace.search_buffers
    n_node_entries = 0
    for i in range(len(samples)):
        row = get_sample_row(samples[i])
        n_node_entries += view.row_starts[row + 1] - view.row_starts[row]
    estimated_n_varying = min(n_node_entries / node.n_rows**_ENTRIES_PER_FEATURE_EXPONENT + 1, n_features)
    best = split_search.create_null_split()
    n_remaining = count_candidate_features(node.n_rows, config)
    n_positions = 1 << permutation_bits
    drawn_fraction = min(n_remaining / estimated_n_varying, 1.0)
    column_cost = drawn_fraction * (len(view.bin_indices) + _FEATURE_DRAW_COST * n_features)
    is_by_column = len(view.column_starts) > 0 and column_cost < n_node_entries
    if is_by_column:
        set_node_membership(samples, True, buffers.column_entries)

    position = 0  # in the permutation
    head = tail = 0  # of the queue, which holds a batch of features (by column) or a window of entries (by row)
    while n_remaining > 0 and (head < tail or position < n_positions):
        if head == tail and is_by_column:
            draw_feature_permutation(node.key, n_features, permutation_bits, position, workspace.permutation_batch)
            position += PERMUTATION_BATCH_SIZE
            head, tail = 0, PERMUTATION_BATCH_SIZE
        elif head == tail:
            estimated_size = _WINDOW_MARGIN * n_remaining / estimated_n_varying * n_positions + 1
            # A window at least doubles `position`, which bounds the number of passes if the estimate is too low.
            window_size = signed(min(max(estimated_size, position), n_positions - position))
            head, tail = 0, _sort_window(samples, view, node, permutation_bits, position, window_size, workspace)
            position += window_size
            continue
        if is_by_column:
            feature = signed(workspace.permutation_batch[head])
            head += 1
            n_entries = collect_column_entries(view, feature, buffers.column_entries) if feature < n_features else 0
        else:
            feature, n_entries = _collect_window_entries(buffers.sort_buffers.keys[0, head:tail], view, buffers)
            head += n_entries
        if n_entries > 0:
            best, is_varying = _evaluate_feature(best, feature, n_entries, view, node, config, workspace)
            n_remaining -= is_varying
    if is_by_column:
        set_node_membership(samples, False, buffers.column_entries)
    return best


@inlined
def _sort_window(
    samples: Array,
    view: SparseView,
    node: NodeSummary,
    permutation_bits: int,
    window_start: int,
    window_size: int,
    workspace: SubtreeWorkspace[SparseSearchBuffers],
) -> int:
    """Collect the node's entries whose features are in the window, and return their number.

    Their keys are left in `sort_buffers.keys[0]`, sorted by permutation position.
    """
    buffers = workspace.search_buffers
    n_keys = 0
    for i in range(len(samples)):
        row = get_sample_row(samples[i])
        start, stop = view.row_starts[row], view.row_starts[row + 1]
        for first_entry in range(start, stop, SPARSE_PADDING):
            features = load_vector(view.features, first_entry, SPARSE_PADDING)
            # The lanes are unsigned, so a position before the window wraps around to a value beyond it.
            positions = (
                invert_feature_permutation(node.key, len(view.zero_bins), permutation_bits, features) - window_start
            )
            lane_mask = signed(pack_mask_bits(positions < window_size))
            lane_mask &= (1 << min(stop - first_entry, SPARSE_PADDING)) - 1  # only the lanes within this row
            store_vector(workspace.permutation_batch, 0, positions)
            while lane_mask:
                lane = count_trailing_zeros(unsigned(lane_mask))
                lane_mask &= lane_mask - 1
                position = signed(workspace.permutation_batch[unsigned(lane)])
                buffers.sort_buffers.keys[0, unsigned(n_keys)] = position << _POSITION_SHIFT | n_keys
                sample = samples[i]
                buffers.window_entries[unsigned(n_keys), 0] = first_entry + lane
                buffers.window_entries[unsigned(n_keys), 1] = sample
                n_keys += 1
    sort_keys(n_keys, _POSITION_SHIFT, _POSITION_SHIFT + compute_permutation_bits(window_size), buffers.sort_buffers)
    return n_keys


@inlined
def _collect_window_entries(keys: Array, view: SparseView, buffers: SparseSearchBuffers) -> tuple[int, int]:
    """Write the entries of the first feature in the sorted `keys` to `column_entries`. Return it and their number."""
    n_entries = 0
    while n_entries < len(keys) and keys[unsigned(n_entries)] >> _POSITION_SHIFT == keys[0] >> _POSITION_SHIFT:
        window_entry = buffers.window_entries[keys[unsigned(n_entries)] & _INDEX_MASK]
        buffers.column_entries.packed_samples[unsigned(n_entries)] = window_entry[1]
        buffers.column_entries.bin_indices[unsigned(n_entries)] = view.bin_indices[unsigned(window_entry[0])]
        n_entries += 1
    first_entry = buffers.window_entries[keys[0] & _INDEX_MASK, 0]
    return signed(view.features[first_entry]), n_entries


@inlined
def _evaluate_feature(
    best: SplitCandidate,
    feature: int,
    n_entries: int,
    view: SparseView,
    node: NodeSummary,
    config: SplitConfig,
    workspace: SubtreeWorkspace[SparseSearchBuffers],
) -> tuple[SplitCandidate, bool]:
    """Score the feature whose entries were just collected. Return the best split so far, and whether it varies."""
    entries = workspace.search_buffers.column_entries
    n_bins = config.n_bins[unsigned(feature)]
    if n_entries == 1 and entries.bin_indices[0] > view.zero_bins[unsigned(feature)]:
        # Most features of a small node only send one row right. A second split that isolates that row can only tie.
        row = get_sample_row(entries.packed_samples[0])
        if workspace.search_buffers.isolating_node_keys[row] == node.key:
            return best, True
        workspace.search_buffers.isolating_node_keys[row] = node.key

    statistics = workspace.histograms.statistics[0, : n_bins * config.n_statistics]
    row_counts = workspace.histograms.row_counts[0]
    build_sparse_histogram(n_entries, entries, view, feature, node.statistics, config, statistics)
    if config.min_samples_leaf > 1:
        count_sparse_histogram_rows(n_entries, entries, view, feature, node.n_rows, row_counts)
    for i in range(n_entries):
        workspace.bin_flags[unsigned(entries.bin_indices[i])] = 1
    workspace.bin_flags[view.zero_bins[unsigned(feature)]] = n_entries < node.n_rows
    n_occupied = histogram.pop_flagged_bins(workspace.bin_flags, n_bins, workspace.split_buffers.occupied_bins)
    if n_occupied > 1:
        best = split_search.update_best_split(
            best, feature, n_occupied, statistics, row_counts, node, config, workspace.split_buffers
        )
    histogram.clear_histogram(statistics, row_counts, workspace.split_buffers.occupied_bins[:n_occupied], config)
    return best, n_occupied > 1
