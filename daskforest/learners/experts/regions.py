"""Partition the feature space into regions, and assign rows to them.

The regions are fitted to the guidance sample. They are the clusters of k-means for partition="input", and the leaves
of a pruned decision tree for partition="output". In both cases each region has a *center*, from which the gates
measure distances.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.kernels.experts.linear import compute_linear_outputs
from daskforest.kernels.experts.routing import TILE_ROWS, counting_sort_by_group, find_nearest_centers
from daskforest.learners.experts.feature_encoder import FeatureEncoder, clip_outliers
from daskforest.learners.experts.params import ExpertParams
from daskforest.learners.experts.trees import train_expert_trees
from daskforest.learners.forest.learner import DECISION_TREE, RANDOM_FOREST
from daskforest.model.encoder import create_binned_view
from daskforest.model.tree_ensemble import TreeEnsemble, find_leaf_indices
from daskforest.store.blocks import RawBlock

_COORDINATE_LIMIT = 8.0  # in standard deviations; without it, k-means would spend a region on a single outlier
_NO_ASSIGNED_REGIONS = np.empty(0, np.int64)

_MAX_KMEANS_ITERATIONS = 20  # the regions only have to be compact, and later iterations move few rows
# With more regions, k-means++ would take most of the time, and random initial centers cover the clusters anyway.
_MAX_KMEANS_PLUS_PLUS_REGIONS = 256
_RANKING_FOREST_PARAMS = {"n_estimators": 16, "max_depth": 10, "min_samples_leaf": 10, "max_features": 0.5}

# The partition tree splits nodes from 1.5 times the target size of a region, into leaves of at least a third of it.
_MIN_SPLIT_SIZE_FACTOR = 1.5
_MIN_LEAF_SIZE_DIVISOR = 3
_INDEPENDENT_SPLITS_PER_FEATURE = 8  # an estimate, as neighboring thresholds are strongly correlated


class DistanceSpace(NamedTuple):
    """The coordinates in which distances are measured: weighted design matrix columns, or principal components."""

    columns: Array  # int64: indices of design matrix columns
    factors: Array  # float64: the weight of each of `columns`
    projection: Array  # float64[n_components, n_columns + 1], with offsets last; it replaces `columns` unless empty

    @classmethod
    def from_column_weights(cls, weights: Array) -> "DistanceSpace":
        """Return the space of the columns with a nonzero entry in `weights[n_columns]`."""
        columns = np.flatnonzero(weights)
        return cls(columns, weights[columns], np.empty((0, len(weights) + 1)))

    @property
    def n_dimensions(self) -> int:
        return len(self.projection) or len(self.columns)

    def project_rows(self, encoder: FeatureEncoder, block: RawBlock, row_indices: Array | None = None) -> Array:
        """Return float32[n_rows, n_dimensions], for `row_indices` of `block` or for all of its rows."""
        points = encoder.encode_rows(block, row_indices, _COORDINATE_LIMIT)
        if len(self.projection):
            # Unlike BLAS, the kernel rounds a row in the same way whichever rows are in the same batch.
            components = np.empty((len(points), len(self.projection)))
            compute_linear_outputs(points, self.projection, components)
            points = components
        elif len(self.columns) < encoder.n_columns or (self.factors != 1).any():
            points = points.take(self.columns, axis=1) * self.factors
        return points.astype(np.float32)


@dataclass(frozen=True, eq=False)
class RegionPartition:
    """The fitted regions. A row belongs to its leaf of `tree` or, without a tree, to the nearest center."""

    feature_encoder: FeatureEncoder
    distance_space: DistanceSpace
    centers: Array  # float32[n_regions, n_dimensions]
    tree: TreeEnsemble | None = None

    def __len__(self) -> int:
        return len(self.centers)

    def assign_regions(self, block: RawBlock) -> Array:
        """Return the region index of each row."""
        if self.tree is not None:
            return _find_partition_leaves(self.tree, block)
        if len(self) == 1:
            return np.zeros(block.n_rows, np.int64)
        region_indices, _ = self.find_nearest_regions(block, 1)
        return region_indices[:, 0]

    def find_nearest_regions(self, block: RawBlock, n_neighbors: int) -> tuple[Array, Array]:
        """Return indices and squared distances [n_rows, n_neighbors] of each row's region and the nearest others."""
        assigned_regions = _NO_ASSIGNED_REGIONS if self.tree is None else _find_partition_leaves(self.tree, block)
        if not block.n_rows:
            return self._find_nearest_centers(self.centers[:0], assigned_regions, n_neighbors)
        row_indices = np.arange(block.n_rows)
        results = []
        for rows in self.feature_encoder.iter_row_slices(block.n_rows):
            points = self.distance_space.project_rows(self.feature_encoder, block, row_indices[rows])
            results.append(self._find_nearest_centers(points, assigned_regions[rows], n_neighbors))
        region_indices, distances = zip(*results, strict=True)
        return np.concatenate(region_indices), np.concatenate(distances)

    def find_neighbor_regions(self, n_neighbors: int) -> Array:
        """Return int64[n_regions, n_neighbors]: each region itself, then the regions with the nearest centers."""
        region_indices, _ = self._find_nearest_centers(self.centers, np.arange(len(self)), n_neighbors)
        return region_indices

    def _find_nearest_centers(self, points: Array, assigned_regions: Array, n_neighbors: int) -> tuple[Array, Array]:
        """Unless `assigned_regions` is empty, it gives the first result of each point."""
        n_regions, n_dimensions = self.centers.shape
        tile = np.zeros(max(n_dimensions, 1) * TILE_ROWS, np.float32)
        tile_distances = np.zeros(n_regions * TILE_ROWS, np.float32)
        region_indices = np.empty((len(points), n_neighbors), np.int64)
        distances = np.empty((len(points), n_neighbors), np.float32)
        find_nearest_centers(points, self.centers, assigned_regions, tile, tile_distances, region_indices, distances)
        return region_indices, distances


def _find_partition_leaves(tree: TreeEnsemble, block: RawBlock) -> Array:
    view = create_binned_view(block.X_binned, np.empty(0, np.int64), tree.metadata.schema)
    return find_leaf_indices(tree.trees, view, np.arange(block.n_rows))


def argsort_by_group(group_indices: Array, n_groups: int) -> tuple[Array, Array]:
    """Return the permutation that sorts `group_indices` stably, and int64[n_groups + 1]: each group's offset in it."""
    group_offsets = np.zeros(n_groups + 1, np.int64)
    np.cumsum(np.bincount(group_indices, minlength=n_groups), out=group_offsets[1:])
    permutation = np.empty(len(group_indices), np.int64)
    counting_sort_by_group(np.ascontiguousarray(group_indices), group_offsets.copy(), permutation)
    return permutation, group_offsets


def fit_regions(
    encoder: FeatureEncoder, sample: RawBlock, n_regions: int, params: ExpertParams, seed: int
) -> RegionPartition:
    """Fit about `n_regions` regions to `sample`. Each contains at least one of its rows, unless it is empty."""
    n_regions = min(n_regions, sample.n_rows)
    if n_regions <= 1:
        empty_space = DistanceSpace.from_column_weights(np.zeros(encoder.n_columns))
        return RegionPartition(encoder, empty_space, np.empty((1, 0), np.float32))
    if params.partition == "input":
        return _fit_kmeans_regions(encoder, sample, n_regions, params, seed)
    return _fit_tree_regions(encoder, sample, n_regions, params, seed)


def _fit_kmeans_regions(
    encoder: FeatureEncoder, sample: RawBlock, n_regions: int, params: ExpertParams, seed: int
) -> RegionPartition:
    from sklearn.cluster import KMeans

    space = _fit_distance_space(encoder, sample, params, seed)
    init = "k-means++" if n_regions <= _MAX_KMEANS_PLUS_PLUS_REGIONS else "random"
    kmeans = KMeans(n_regions, init=init, n_init=1, max_iter=_MAX_KMEANS_ITERATIONS, random_state=seed, copy_x=False)
    # KMeans converts the weights to float32, so they are scaled into its range.
    weights = sample.weights / sample.weights.max() if len(sample.weights) else None
    centers = kmeans.fit(space.project_rows(encoder, sample), sample_weight=weights).cluster_centers_
    # If the sample has few distinct rows, some centers get none.
    nonempty_regions = np.unique(RegionPartition(encoder, space, centers).assign_regions(sample))
    return RegionPartition(encoder, space, centers[nonempty_regions])


def _fit_distance_space(encoder: FeatureEncoder, sample: RawBlock, params: ExpertParams, seed: int) -> DistanceSpace:
    """Apply the dimensionality reduction of `params.reduction`."""
    if params.reduction == "ranking":
        forest_params = RANDOM_FOREST.create_params(params.task, _RANKING_FOREST_PARAMS)
        forest = train_expert_trees(encoder.schema, sample, forest_params, seed)
        return _build_importance_space(encoder, forest, params.effective_n_dimensions)
    full_space = DistanceSpace.from_column_weights(np.ones(encoder.n_columns))
    if params.reduction is None:
        return full_space
    from sklearn.decomposition import PCA

    points = full_space.project_rows(encoder, sample).astype(np.float64)
    with np.errstate(invalid="ignore"):  # PCA divides by the total variance, which may be 0
        pca = PCA(min(params.effective_n_dimensions, *points.shape), random_state=seed).fit(points)
    projection = np.column_stack([pca.components_, -pca.components_ @ pca.mean_])
    return full_space._replace(projection=projection.copy(order="C"))


def _build_importance_space(encoder: FeatureEncoder, ensemble: TreeEnsemble, n_features: int) -> DistanceSpace:
    """Keep the `n_features` most important features, and weight their squared differences by importance."""
    importances = ensemble.feature_importances[encoder.schema.feature_columns]
    importances = importances.copy() if importances.any() else np.ones_like(importances)
    importances[np.argsort(-importances, kind="stable")[n_features:]] = 0
    return DistanceSpace.from_column_weights(np.sqrt(importances)[encoder.source_features])


def _fit_tree_regions(
    encoder: FeatureEncoder, sample: RawBlock, n_regions: int, params: ExpertParams, seed: int
) -> RegionPartition:
    schema = encoder.schema
    if params.task == "regression":  # otherwise one outlier would raise `ccp_alpha` enough to prune every split
        target_columns = [clip_outliers(column, sample.weights_or_none) for column in sample.target.T]
        sample = sample._replace(target=np.column_stack(target_columns))
    rows_per_region = sample.n_rows / n_regions
    tree_values: dict[str, float] = {
        "min_samples_split": max(2, math.ceil(_MIN_SPLIT_SIZE_FACTOR * rows_per_region)),
        "min_samples_leaf": max(1, round(rows_per_region / _MIN_LEAF_SIZE_DIVISOR)),
    }
    unpruned_tree = train_expert_trees(schema, sample, DECISION_TREE.create_params(params.task, tree_values), seed)
    tree_values["ccp_alpha"] = _estimate_noise_gain(unpruned_tree, sample, schema.n_features)
    tree = train_expert_trees(schema, sample, DECISION_TREE.create_params(params.task, tree_values), seed)

    space = _build_importance_space(encoder, tree, schema.n_features)
    leaf_indices = _find_partition_leaves(tree, sample)
    coordinate_sums = np.zeros((tree.n_leaves, space.n_dimensions))
    np.add.at(coordinate_sums, leaf_indices, space.project_rows(encoder, sample))
    centers = coordinate_sums / np.bincount(leaf_indices)[:, None]
    return RegionPartition(encoder, space, centers.astype(np.float32), tree)


def _estimate_noise_gain(tree: TreeEnsemble, sample: RawBlock, n_features: int) -> float:
    """Return the impurity decrease per row that a split would achieve on noise, given the residuals of `tree`.

    On noise, the best of m splits reduces the sum of squared errors by about 2 ln(m) times their mean.
    """
    outputs = tree.predict_encoded(sample.X_binned)
    if tree.metadata.params.is_regression:
        impurities = ((outputs - sample.target) ** 2).mean(axis=1)
    else:
        impurities = 1 - (outputs**2).sum(axis=1)
    mean_impurity = np.average(impurities, weights=sample.weights_or_none)
    return float(2 * math.log(_INDEPENDENT_SPLITS_PER_FEATURE * n_features) * mean_impurity / sample.n_rows)
