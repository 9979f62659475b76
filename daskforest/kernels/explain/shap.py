"""Exact path-dependent TreeSHAP, in time proportional to a tree's leaves times its depth.

For each feature on a leaf's path, let z, the *cover fraction*, be the fraction of the training weight that follows the
path at that feature's splits. Let o be 1 if the row follows the path at all of them, and otherwise 0. With the *factor*
f(t) = z + (o - z) t, the leaf contributes to a feature's SHAP value its own value times the integral over [0, 1] of
(o - z) / f(t) times the product of every feature's f(t).

That is a polynomial, which Gauss-Legendre quadrature integrates exactly. The product is built on the way down a tree
and summed over the leaves on the way up. Each edge then contributes to its feature the change that it makes to
(o - z) / f(t), so the changes of a feature that a path repeats add up to its last value.

A *tile* is SHAP_TILE_ROWS rows that traverse a tree together, one in each vector lane.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, Tree
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.partitioning import get_bin_index, is_routed_left
from daskforest.kernels.common.simd import load_vector, store_vector, where

SHAP_TILE_ROWS = 32

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 8
_POINTS_PER_SQRT_FEATURE = 3.2  # see `count_quadrature_points`

# A node on the current path, and the edge into it.
PATH_NODE_DTYPE = np.dtype(
    [
        ("split_index", np.int64),
        ("first_leaf", np.int64),
        ("n_splits", np.int64),  # in the node's subtree; 0 for a leaf
        ("n_visited_children", np.int64),  # a leaf starts at 2
        ("feature", np.int64),  # of the parent's split
        ("previous_depth", np.int64),  # of the nearest edge above with the same feature, or 0
        ("cover_fraction", np.float64),  # the feature's z, down to this edge
    ]
)

_compute_gauss_legendre = cache(np.polynomial.legendre.leggauss)


class ShapWorkspace(NamedTuple):
    """Scratch space with an entry for each depth of the current path.

    Depth 0 is the root. It has z = o = 1, and so also represents a feature that the path has not used yet.
    """

    quadrature_points: Array  # float64[n_points], in (0, 1)
    quadrature_weights: Array  # float64[n_points]
    path_nodes: Array  # PATH_NODE_DTYPE[n_depths]
    goes_left: Array  # float64[n_depths, SHAP_TILE_ROWS], flat: 1 or 0, at the node's split
    follows_path: Array  # float64[n_depths, SHAP_TILE_ROWS], flat: o, for the feature of the edge into the node
    inverse_factors: Array  # float64[n_depths, n_points]: 1 / f(t) for o = 1
    products: Array  # float64[n_depths, n_points, SHAP_TILE_ROWS], flat: the product of the factors
    sums: Array  # as `products`: the sum of leaf value times product, over the leaves below the node
    last_feature_depths: Array  # int64[n_features]: the deepest edge of the path with the feature; zero between calls


def create_shap_workspace(max_depth: int, max_path_features: int, n_features: int) -> ShapWorkspace:
    """Return a workspace for a tree whose paths have at most `max_path_features` distinct features."""
    points, weights = _compute_gauss_legendre(count_quadrature_points(max_path_features))
    n_depths = max_depth + 1
    path_nodes = np.zeros(n_depths, PATH_NODE_DTYPE)
    path_nodes["cover_fraction"] = 1
    return ShapWorkspace(
        quadrature_points=(points + 1) / 2,  # mapped from [-1, 1]
        quadrature_weights=weights / 2,
        path_nodes=path_nodes,
        goes_left=_allocate_aligned_ones(n_depths * SHAP_TILE_ROWS),
        follows_path=_allocate_aligned_ones(n_depths * SHAP_TILE_ROWS),
        inverse_factors=np.ones((n_depths, len(points))),
        products=_allocate_aligned_ones(n_depths * len(points) * SHAP_TILE_ROWS),
        sums=_allocate_aligned_ones(n_depths * len(points) * SHAP_TILE_ROWS),
        last_feature_depths=np.zeros(n_features, np.int64),
    )


def _allocate_aligned_ones(size: int) -> Array:
    """Return float64 ones that start at a cache line. A vector that straddles two costs twice as much to access."""
    array = np.ones(size + _CACHE_LINE_BYTES // _FLOAT_BYTES)
    start = (-array.ctypes.data % _CACHE_LINE_BYTES) // _FLOAT_BYTES
    return array[start : start + size]


def count_quadrature_points(max_path_features: int) -> int:
    """Return the number of Gauss-Legendre points for paths with this many distinct features.

    Half as many points as features are exact. Beyond 40 features, fewer are exact to rounding error: a product of n
    factors has Chebyshev coefficients that fall as exp(-k² / n), and m points integrate up to degree k = 2m.
    """
    n_exact_points = (max_path_features + 1) // 2
    n_sufficient_points = int(_POINTS_PER_SQRT_FEATURE * max_path_features**0.5) + 1
    return max(1, min(n_exact_points, n_sufficient_points))


@kernel
def count_max_path_features(splits: Array, topology: Array, path_features: Array, feature_counts: Array) -> int:
    """Return the largest number of distinct features on one path of a tree. `topology` gives each split's depth.

    `path_features` is int64[max_depth] and `feature_counts` is int64[n_features], all zero. Both are overwritten.
    """
    depth = n_distinct = max_distinct = 0
    for index in range(len(splits)):
        while depth > topology[index].depth:
            depth -= 1
            feature_counts[path_features[depth]] -= 1
            n_distinct -= feature_counts[path_features[depth]] == 0
        path_features[depth] = splits[index].feature
        n_distinct += feature_counts[path_features[depth]] == 0
        feature_counts[path_features[depth]] += 1
        depth += 1
        max_distinct = max(max_distinct, n_distinct)
    return max_distinct


@kernel
def accumulate_shap_values(
    tree: Tree,
    leaf_values: Array,
    prefix_sums: Array,
    view: DenseOrSparseView,
    n_rows: int,
    workspace: ShapWorkspace,
    out: Array,
) -> None:
    """Add one tree's SHAP values for one output to `out[n_tiles, n_features * SHAP_TILE_ROWS]`.

    `leaf_values` is float64[n_leaves]. `prefix_sums` is int64[n_leaves + 1, 2]: the weight of the leaves before each
    index, and how many of their values are not 0. The last row pads the last tile.
    """
    nodes = workspace.path_nodes
    n_tiles = len(out) if len(tree.splits) else 0  # a tree without a split contributes nothing
    for tile in range(n_tiles):
        depth = 0
        nodes[0].split_index = 0
        nodes[0].first_leaf = 0
        nodes[0].n_splits = len(tree.splits)
        nodes[0].n_visited_children = 0
        while depth or nodes[0].n_visited_children < 2:
            node = nodes[depth]
            if node.n_visited_children == 2:
                _leave_node(workspace, depth, out[tile])
                depth -= 1
                continue

            split = tree.splits[node.split_index]
            is_left = node.n_visited_children == 0
            child = nodes[depth + 1]
            n_left = signed(split.n_left)
            child.feature = split.feature
            n_unrouted_lanes = SHAP_TILE_ROWS if is_left else 0  # the right child reuses the decisions
            for lane in range(n_unrouted_lanes):
                bin_index = get_bin_index(view, min(tile * SHAP_TILE_ROWS + lane, n_rows - 1), child.feature)
                is_row_left = is_routed_left(bin_index, signed(split.rule), tree.category_sets)
                workspace.goes_left[unsigned(depth * SHAP_TILE_ROWS + lane)] = is_row_left
            n_skipped_leaves = 0 if is_left else n_left + 1
            child.split_index, child.first_leaf = (
                node.split_index + max(n_skipped_leaves, 1),
                node.first_leaf + n_skipped_leaves,
            )
            child.n_splits = n_left if is_left else node.n_splits - n_skipped_leaves
            child.n_visited_children = 0 if child.n_splits else 2
            node.n_visited_children += 1

            start_sums = prefix_sums[child.first_leaf]
            stop_sums = prefix_sums[child.first_leaf + child.n_splits + 1]
            if stop_sums[1] > start_sums[1]:  # skip subtrees of zeros: most of a deep tree has no row of any one class
                child_weight = stop_sums[0] - start_sums[0]
                node_weight = prefix_sums[node.first_leaf + node.n_splits + 1, 0] - prefix_sums[node.first_leaf, 0]
                edge_fraction = child_weight / node_weight
                depth += 1
                leaf_value = 0.0 if child.n_splits else leaf_values[child.first_leaf]
                _enter_node(workspace, depth, is_left, edge_fraction, leaf_value)


@inlined
def _enter_node(workspace: ShapWorkspace, depth: int, is_left: bool, edge_fraction: float, leaf_value: float) -> None:
    """Compute the node's product from its parent's, with the edge's new factor replacing the feature's previous one.

    `edge_fraction` is the node's weight over its parent's. `leaf_value` is 0 for a split, whose sum starts empty.
    """
    node = workspace.path_nodes[depth]
    n_points = len(workspace.quadrature_points)
    previous_depth = workspace.last_feature_depths[node.feature]
    node.previous_depth = previous_depth
    cover_fraction = workspace.path_nodes[previous_depth].cover_fraction * edge_fraction
    node.cover_fraction = cover_fraction
    workspace.last_feature_depths[node.feature] = depth

    previous_follows = load_vector(workspace.follows_path, previous_depth * SHAP_TILE_ROWS, SHAP_TILE_ROWS)
    goes_left = load_vector(workspace.goes_left, (depth - 1) * SHAP_TILE_ROWS, SHAP_TILE_ROWS)
    other_side = 1.0 - is_left
    follows = where(goes_left != other_side, previous_follows, 0.0)
    store_vector(workspace.follows_path, depth * SHAP_TILE_ROWS, follows)
    is_on_path = follows > 0.0
    was_on_path = previous_follows > 0.0
    for point in range(n_points):
        t = workspace.quadrature_points[point]
        previous_inverse = workspace.inverse_factors[previous_depth, point]
        offset = (depth * n_points + point) * SHAP_TILE_ROWS
        off_path_factor = cover_fraction * (1.0 - t)
        on_path_factor = off_path_factor + t
        workspace.inverse_factors[depth, point] = 1.0 / on_path_factor
        # The new factor over the previous one. For a row that had already left the path, (1 - t) cancels.
        ratio = where(
            is_on_path,
            on_path_factor * previous_inverse,
            where(was_on_path, off_path_factor * previous_inverse, edge_fraction),
        )
        product = load_vector(workspace.products, offset - n_points * SHAP_TILE_ROWS, SHAP_TILE_ROWS) * ratio
        store_vector(workspace.products, offset, product)
        store_vector(workspace.sums, offset, product * leaf_value)


@inlined
def _leave_node(workspace: ShapWorkspace, depth: int, out: Array) -> None:
    """Add the edge's contribution to its feature in the tile `out`, and add the node's sum to its parent's."""
    node = workspace.path_nodes[depth]
    n_points = len(workspace.quadrature_points)
    previous_depth = node.previous_depth
    follows = load_vector(workspace.follows_path, depth * SHAP_TILE_ROWS, SHAP_TILE_ROWS)
    is_on_path = follows > 0.0
    contribution = follows * 0.0
    for point in range(n_points):
        offset = (depth * n_points + point) * SHAP_TILE_ROWS
        weight = workspace.quadrature_weights[point]
        # Each term is (o - z) / f(t), which is 1 / (t - 1) for o = 0.
        previous_fraction = workspace.path_nodes[previous_depth].cover_fraction
        previous_term = (1.0 - previous_fraction) * workspace.inverse_factors[previous_depth, point]
        on_path_term = (1.0 - node.cover_fraction) * workspace.inverse_factors[depth, point]
        on_path_change = weight * (on_path_term - previous_term)
        off_path_term = 1.0 / (workspace.quadrature_points[point] - 1.0)
        off_path_change = weight * (off_path_term - previous_term)
        node_sum = load_vector(workspace.sums, offset, SHAP_TILE_ROWS)
        parent_offset = offset - n_points * SHAP_TILE_ROWS
        contribution += node_sum * where(is_on_path, on_path_change, off_path_change)
        parent_sum = load_vector(workspace.sums, parent_offset, SHAP_TILE_ROWS)
        store_vector(workspace.sums, parent_offset, parent_sum + node_sum)

    # For a row that had already left the path, this edge does not change the term.
    feature_offset = node.feature * SHAP_TILE_ROWS
    was_on_path = load_vector(workspace.follows_path, previous_depth * SHAP_TILE_ROWS, SHAP_TILE_ROWS) > 0.0
    shap_values = load_vector(out, feature_offset, SHAP_TILE_ROWS)
    store_vector(out, feature_offset, shap_values + where(was_on_path, contribution, 0.0))
    workspace.last_feature_depths[node.feature] = previous_depth
