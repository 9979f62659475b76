"""Collecting each feature's distinct values, and converting numeric values to bin indices.

`edges` holds the ascending bin edges of all features, concatenated, and `edge_starts` is int64[n_features + 1] with
each feature's offset. A value's bin index is 1 plus the number of edges below it, so a value equal to an edge falls in
the lower bin. NaN gets MISSING_BIN. The kernels detect NaN as the only value that differs from itself.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.simd import count_true_lanes, float_to_bits, load_vector

_FAN_OUT = 16
_N_LANES = 8  # two vectors hold the keys of one search tree node
_TILE_ROWS = 128  # rows that stay in the CPU cache while each of their columns is visited
_EMPTY_SLOT = -1  # the bits of a NaN, which is never stored


class DistinctValueSets(NamedTuple):
    """An open-addressing hash set of each feature's values. A set is no longer updated once it exceeds `max_size`."""

    slots: Array  # int64[n_features, a power of two]: the bits of float64 values
    sizes: Array  # int64[n_features]
    has_missing: Array  # bool[n_features]; reliable only for the sets that have not exceeded `max_size`
    max_size: int

    @classmethod
    def allocate_sets(cls, n_features: int, max_size: int) -> "DistinctValueSets":
        """Return empty sets, each with more than twice `max_size` slots."""
        n_slots = 1 << (2 * max_size).bit_length()
        return cls(
            slots=np.full((n_features, n_slots), _EMPTY_SLOT),
            sizes=np.zeros(n_features, np.int64),
            has_missing=np.zeros(n_features, bool),
            max_size=max_size,
        )

    def get_values(self, feature: int) -> Array | None:
        """Return the feature's distinct values, unsorted, or None if there are more than `max_size`."""
        if self.sizes[feature] > self.max_size:
            return None
        slots = self.slots[feature]
        return slots[slots != _EMPTY_SLOT].view(np.float64)


@kernel
def collect_distinct_values(X: Array, sets: DistinctValueSets) -> None:
    """Add the values of `X[n_rows, n_features]`, except NaN, to `sets`."""
    slot_mask = sets.slots.shape[1] - 1
    for start in range(0, len(X), _TILE_ROWS):
        tile = X[start : start + _TILE_ROWS]
        for feature in range(X.shape[1]):
            slots = sets.slots[feature]
            for row in range(len(tile) if sets.sizes[feature] <= sets.max_size else 0):
                value = np.float64(tile[row, feature]) + 0.0  # the addition turns -0.0 into 0.0
                bits = float_to_bits(value)
                # Fibonacci hashing: the multiplier is 2**64 divided by the golden ratio.
                value_hash = (unsigned(bits ^ (bits >> 32)) * unsigned(0x9E3779B97F4A7C15)) >> unsigned(40)
                slot = signed(value_hash) & slot_mask
                while slots[unsigned(slot)] != bits and slots[unsigned(slot)] != _EMPTY_SLOT:
                    slot = (slot + 1) & slot_mask
                if value != value:
                    sets.has_missing[feature] = True
                elif slots[unsigned(slot)] == _EMPTY_SLOT and sets.sizes[feature] <= sets.max_size:
                    slots[unsigned(slot)] = bits
                    sets.sizes[feature] += 1


@inlined
def compute_midpoint(low: float, high: float) -> float:
    """Return the midpoint without overflow, or `low` if rounding or an infinity puts it outside [low, high)."""
    midpoint = low / 2 + high / 2
    return midpoint if low <= midpoint < high else low


@kernel
def write_midpoints(values: Array, out: Array) -> None:
    """Write the `len(values) - 1` edges that give each of the ascending `values` a separate bin."""
    for i in range(len(values) - 1):
        out[i] = compute_midpoint(values[i], values[i + 1])


class EdgeSearchTrees(NamedTuple):
    """Each feature's edges as a 16-way search tree, stored level by level and padded with infinity.

    The last level holds all edges. A key on a higher level is the highest edge in its subtree.
    """

    keys: Array  # of the dtype of the values to bin
    starts: Array  # int64[n_features]: each tree's offset in `keys`
    depths: Array  # int64[n_features]


def build_edge_search_trees(edges: Array, edge_starts: Array, dtype: DTypeLike = np.float64) -> EdgeSearchTrees:
    """Build the search trees for values of `dtype`.

    The edges are rounded down to `dtype`: a float32 is above an edge exactly if it is above that rounded edge.
    """
    with np.errstate(over="ignore"):
        rounded_edges = edges.astype(dtype)
    np.nextafter(rounded_edges, -np.inf, out=rounded_edges, where=rounded_edges > edges)
    depths = 1 + np.searchsorted(_FAN_OUT ** np.arange(1, 4), np.diff(edge_starts), side="right")
    key_counts = (_FAN_OUT ** (depths + 1) - _FAN_OUT) // (_FAN_OUT - 1)
    trees = EdgeSearchTrees(np.empty(key_counts.sum(), dtype), np.cumsum(key_counts) - key_counts, depths)
    _fill_edge_trees(rounded_edges, edge_starts, trees)
    return trees


@kernel
def _fill_edge_trees(edges: Array, edge_starts: Array, trees: EdgeSearchTrees) -> None:
    for feature in range(len(trees.starts)):
        feature_edges = edges[edge_starts[feature] : edge_starts[feature + 1]]
        level_start = trees.starts[feature]
        n_keys = _FAN_OUT
        edges_per_key = 1
        for _ in range(trees.depths[feature] - 1):
            edges_per_key *= _FAN_OUT
        while edges_per_key:
            for index in range(n_keys):
                last_edge = (index + 1) * edges_per_key - 1
                trees.keys[level_start + index] = feature_edges[last_edge] if last_edge < len(feature_edges) else np.inf
            level_start += n_keys
            n_keys *= _FAN_OUT
            edges_per_key //= _FAN_OUT


@kernel
def bin_dense_values(X: Array, columns: Array, trees: EdgeSearchTrees, X_binned: Array) -> None:
    """Fill `X_binned[n_rows, n_features]`. Feature i is read from `X[:, columns[i]]`."""
    for start in range(0, len(X), _TILE_ROWS):
        tile = X[start : start + _TILE_ROWS]
        binned_tile = X_binned[start : start + _TILE_ROWS]
        for feature in range(len(columns)):
            values = tile[:, columns[feature]]
            keys = trees.keys[trees.starts[feature] :]
            depth = trees.depths[feature]
            if depth == 2:  # the usual case: 16 to 255 edges
                _bin_with_two_levels(values, keys, binned_tile[:, feature])
            elif depth == 1 and keys[1] == np.inf:
                _bin_with_one_edge(values, keys[0], binned_tile[:, feature])
            else:
                _bin_with_any_depth(values, keys, depth, binned_tile[:, feature])


@inlined
def _bin_with_one_edge(values: Array, edge: float, out: Array) -> None:
    """Write MISSING_BIN (0) for NaN, 1 for a value up to `edge`, and 2 for a value above it."""
    for row in range(len(values)):
        out[row] = signed(values[row] == values[row]) + signed(values[row] > edge)


@inlined
def _count_keys_below(keys: Array, node_start: int, value: float) -> int:
    """Count the keys of one search tree node that are below `value`."""
    return count_true_lanes(
        load_vector(keys, node_start, _N_LANES) < value, load_vector(keys, node_start + _N_LANES, _N_LANES) < value
    )


@inlined
def _bin_with_two_levels(values: Array, keys: Array, out: Array) -> None:
    """Search each level in a separate loop, because the processor overlaps more iterations of a short loop."""
    lower_root_keys = load_vector(keys, 0, _N_LANES)
    upper_root_keys = load_vector(keys, _N_LANES, _N_LANES)
    for row in range(len(values)):
        out[row] = count_true_lanes(lower_root_keys < values[row], upper_root_keys < values[row]) * _FAN_OUT
    for row in range(len(values)):
        value = values[row]
        n_below = signed(out[row])
        out[row] = n_below + _count_keys_below(keys, _FAN_OUT + n_below, value) + (value == value)


@inlined
def _bin_with_any_depth(values: Array, keys: Array, depth: int, out: Array) -> None:
    for row in range(len(values)):
        value = values[row]
        n_below = 0
        level_start = 0
        level_size = _FAN_OUT
        for _ in range(depth):
            n_below = n_below * _FAN_OUT + _count_keys_below(keys, level_start + n_below * _FAN_OUT, value)
            level_start += level_size
            level_size *= _FAN_OUT
        out[row] = n_below + (value == value)  # no edge is below NaN, so it gets MISSING_BIN


@kernel
def bin_sparse_values(features: Array, values: Array, edges: Array, edge_starts: Array, out: Array) -> None:
    """Write the bin index of each sparse entry. Most sparse features have too few edges to benefit from a tree."""
    for entry in range(len(values)):
        out[entry] = find_bin_index(values[entry], features[entry], edges, edge_starts)


@inlined
def find_bin_index(value: float, feature: int, edges: Array, edge_starts: Array) -> int:
    """Return the bin index of one value, by a binary search of the feature's edges."""
    first_edge = edge_starts[feature]
    low = first_edge
    high = edge_starts[feature + 1]
    while low < high:
        middle = (low + high) >> 1
        if edges[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low - first_edge + 1 if value == value else MISSING_BIN
