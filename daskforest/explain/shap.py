"""SHAP values: the contribution of each column to the difference between a row's prediction and the mean prediction.

kernels/explain/shap.py has the algorithm, path-dependent TreeSHAP. It processes *tiles* of SHAP_TILE_ROWS rows, for
one tree and one raw output at a time.
"""

from collections.abc import Sequence

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import LEAF_CLASS_FRACTIONS, LEAF_TARGET_MEANS, Array, DenseOrSparseView, Tree
from daskforest.core.errors import ParameterError
from daskforest.engine.queries import Query
from daskforest.kernels.explain.shap import (
    SHAP_TILE_ROWS,
    accumulate_shap_values,
    count_max_path_features,
    count_quadrature_points,
    create_shap_workspace,
)
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import compute_topology
from daskforest.store.blocks import BinnedMatrix

_TREE_COPIES = 6  # a tree, its topology, and its leaf values in several layouts
_RESULT_COPIES = 3  # the tiles, the scaled tiles, and the result
_LEAVES_PER_TRAVERSAL = 4  # explaining this many leaves costs as much as one traversal of a tree


class ShapQuery(Query[TreeEnsemble]):
    """Computes float64[n_rows, n_columns, n_raw_outputs].

    The last axis is omitted for a regression with one target, and for a boosted classifier with one score.
    """

    series_name = "shap"
    stage_name = "Explaining"
    min_batch_rows = SHAP_TILE_ROWS

    def __init__(self, model: TreeEnsemble) -> None:
        if model.metadata.params.has_rotations or model.metadata.oblique_splits:
            raise ParameterError(
                "SHAP values are not available for rotated or oblique trees, which split on linear combinations of "
                "columns; use permutation importance or partial dependence"
            )

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        metadata = model.metadata
        schema = metadata.schema
        n_rows = X_binned.shape[0]
        n_tiles = divide_rounding_up(n_rows, SHAP_TILE_ROWS)
        [(_, view)] = metadata.iter_tree_views(X_binned, range(len(model)))  # without rotations, there is one view

        tiles = np.zeros((metadata.n_raw_outputs, n_tiles, schema.n_features * SHAP_TILE_ROWS))
        for tree_index in range(len(model)):
            _accumulate_tree(model.get_tree(tree_index), tree_index, metadata, view, n_rows, tiles)
        if _has_class_fractions(metadata):  # probabilities sum to 1, so the SHAP values of all classes sum to 0
            tiles[0] -= tiles[1:].sum(axis=0)
        tiles = np.ldexp(metadata.aggregate_raw_predictions(tiles, len(model)), -metadata.scale_bits)
        tiles = tiles.reshape(metadata.n_raw_outputs, n_tiles, -1, SHAP_TILE_ROWS)

        values = np.zeros((n_tiles, SHAP_TILE_ROWS, schema.n_columns, metadata.n_raw_outputs))
        values[:, :, schema.feature_columns] = tiles.transpose(1, 3, 2, 0)
        return values.reshape(-1, *_get_row_shape(metadata))[:n_rows]

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        return np.zeros((0, *_get_row_shape(model.metadata)))

    def get_output_labels(self, model: TreeEnsemble) -> Sequence[str]:
        metadata = model.metadata
        column_names = [metadata.schema.get_column_name(column) for column in range(metadata.schema.n_columns)]
        if not _has_output_axis(metadata):
            return column_names
        return [f"{column_name}_{output_name}" for column_name in column_names for output_name in metadata.output_names]

    def count_values_per_row(self, model: TreeEnsemble) -> int:
        return _RESULT_COPIES * model.metadata.schema.n_columns * model.metadata.n_outputs

    def estimate_task_bytes(self, model: TreeEnsemble) -> int:
        n_points = count_quadrature_points(min(model.max_depth, model.metadata.schema.n_features))
        workspace_bytes = 2 * 8 * SHAP_TILE_ROWS * (model.max_depth + 1) * n_points  # float64 products and sums
        min_batch_bytes = 2 * 8 * SHAP_TILE_ROWS * self.count_values_per_row(model)  # one tile, and one of padding
        return _TREE_COPIES * model.max_tree_bytes + workspace_bytes + min_batch_bytes

    def estimate_traversals_per_row(self, model: TreeEnsemble) -> int:
        return model.n_leaves // _LEAVES_PER_TRAVERSAL + len(model)


def _has_class_fractions(metadata: TreeMetadata) -> bool:
    return metadata.get_leaf_value_mode(0) == LEAF_CLASS_FRACTIONS


def _has_output_axis(metadata: TreeMetadata) -> bool:
    return _has_class_fractions(metadata) or metadata.n_raw_outputs > 1


def _get_row_shape(metadata: TreeMetadata) -> tuple[int, ...]:
    if _has_output_axis(metadata):
        return metadata.schema.n_columns, metadata.n_raw_outputs
    return (metadata.schema.n_columns,)


def _list_explained_outputs(metadata: TreeMetadata, tree_index: int) -> Sequence[int]:
    """Return the raw outputs that a tree contributes to, except a first class fraction, which follows from the rest."""
    leaf_value_mode = metadata.get_leaf_value_mode(tree_index)
    if leaf_value_mode == LEAF_CLASS_FRACTIONS:
        return range(1, metadata.n_raw_outputs)
    if leaf_value_mode == LEAF_TARGET_MEANS:
        return range(metadata.n_raw_outputs)
    return [leaf_value_mode]  # any other mode is the index of the tree's only output


def _accumulate_tree(
    tree: Tree, tree_index: int, metadata: TreeMetadata, view: DenseOrSparseView, n_rows: int, tiles: Array
) -> None:
    """Add one tree's SHAP values, in fixed-point units, to `tiles[n_raw_outputs, n_tiles, :]`."""
    n_features = metadata.schema.n_features
    topology = compute_topology(tree)
    max_depth = int(topology["depth"].max(initial=0)) + 1
    max_path_features = count_max_path_features(
        tree.splits, topology, np.empty(max_depth, np.int64), np.zeros(n_features, np.int64)
    )
    workspace = create_shap_workspace(max_depth, max_path_features, n_features)

    leaf_weights = tree.leaves[:, 0]
    prefix_sums = np.zeros((len(leaf_weights) + 1, 2), np.int64)  # of leaf weights, and of non-zero leaf values
    prefix_sums[1:, 0] = leaf_weights.cumsum()
    entry_leaves, entry_outputs, entry_sums = metadata.get_leaf_entries(tree, tree_index)
    for output_index in _list_explained_outputs(metadata, tree_index):
        entries = np.flatnonzero(entry_outputs == output_index)
        leaf_sums = np.zeros(len(leaf_weights))
        leaf_sums[entry_leaves[entries]] = entry_sums[entries]
        prefix_sums[1:, 1] = (leaf_sums != 0).cumsum()
        leaf_values = leaf_sums / leaf_weights
        accumulate_shap_values(tree, leaf_values, prefix_sums, view, n_rows, workspace, tiles[output_index])
