"""Assign rows to regions: find their nearest centers, draw a random number for each, and sort them by group.

A *region* is the set of rows that an expert is fitted to, and its *center* is a point in the space of encoded features.
A *tile* is TILE_ROWS points that are processed together, one in each vector lane.
"""

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import kernel, unsigned
from daskforest.kernels.common.hashing import draw_uniform_bits
from daskforest.kernels.common.simd import create_lane_indices, load_vector, store_vector, where

TILE_ROWS = 64

# `draw_uniform_bits` returns 63 bits, of which a float64 holds 53.
_DISCARDED_BITS = 10
_MANTISSA_RANGE = 2.0**53


@kernel
def find_nearest_centers(
    points: Array,
    centers: Array,
    assigned_centers: Array,
    tile: Array,
    tile_distances: Array,
    out_indices: Array,
    out_distances: Array,
) -> None:
    """Write each point's k nearest centers to `out_indices[n_points, k]`, and the squared distances to `out_distances`.

    The lowest index wins a tie. Unless `assigned_centers` is empty, it gives each point's first center, however far
    that is. All floats are float32. `tile` and `tile_distances` are scratch, with TILE_ROWS values for each dimension
    (at least one) and for each center.
    """
    n_centers, n_dimensions = centers.shape
    zeros = create_lane_indices(np.float32, TILE_ROWS) * 0
    for tile_start in range(0, len(points), TILE_ROWS):
        n_lanes = min(TILE_ROWS, len(points) - tile_start)
        for lane in range(n_lanes):
            for dimension in range(n_dimensions):
                tile[unsigned(dimension * TILE_ROWS + lane)] = points[unsigned(tile_start + lane), dimension]
        for center in range(n_centers):
            distances = zeros
            for dimension in range(n_dimensions):
                differences = load_vector(tile, dimension * TILE_ROWS, TILE_ROWS) - centers[center, dimension]
                distances = distances + differences * differences
            store_vector(tile_distances, center * TILE_ROWS, distances)

        for rank in range(out_indices.shape[1]):
            min_distances = zeros + np.inf
            nearest_centers = zeros
            for center in range(n_centers):
                distances = load_vector(tile_distances, center * TILE_ROWS, TILE_ROWS)
                is_nearer = distances < min_distances
                min_distances = where(is_nearer, distances, min_distances)
                nearest_centers = where(is_nearer, center, nearest_centers)
            store_vector(tile, 0, nearest_centers)  # the tile's coordinates are no longer needed
            for lane in range(n_lanes):
                point = tile_start + lane
                center = assigned_centers[point] if len(assigned_centers) and rank == 0 else int(tile[lane])
                distance = tile_distances[center * TILE_ROWS + lane]
                out_indices[point, rank] = center
                out_distances[point, rank] = distance
                tile_distances[center * TILE_ROWS + lane] = np.inf  # exclude it from the later ranks


@kernel
def draw_row_uniforms(key: int, table_rows: Array, out: Array) -> None:
    """Overwrite `out[i]` with a uniform number in [0, 1) that depends only on `key` and `table_rows[i]`."""
    for i in range(len(table_rows)):
        out[i] = (draw_uniform_bits(key, table_rows[i]) >> _DISCARDED_BITS) / _MANTISSA_RANGE


@kernel
def counting_sort_by_group(groups: Array, group_offsets: Array, out: Array) -> None:
    """Overwrite `out` with the row indices, sorted stably by `groups[row]`.

    `group_offsets` holds each group's start in `out` on entry, and its stop on return.
    """
    for row in range(len(groups)):
        group = unsigned(groups[row])
        out[unsigned(group_offsets[group])] = row
        group_offsets[group] += 1
