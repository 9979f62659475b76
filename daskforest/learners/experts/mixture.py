"""The fitted model of local experts: the regions, their experts and the gate.

For each row, the gate selects k regions and a weight for each. The prediction is the weighted sum of those regions'
predictions. A region with several experts predicts their average.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.engine.queries import Query
from daskforest.kernels.experts.linear import LinearExpertBatch
from daskforest.learners.experts.expert import CONSTANT_EXPERT_INDEX, Expert, ExpertModel
from daskforest.learners.experts.linear import add_linear_predictions, build_linear_expert_batch
from daskforest.learners.experts.params import ExpertParams, LinearExpertParams, get_candidate_name
from daskforest.learners.experts.regions import RegionPartition, argsort_by_group
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.base import Model
from daskforest.model.encoder import BinEncoder
from daskforest.model.metadata import ModelMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.store.blocks import RawBlock, extract_raw_values

_MAX_GATED_PAIRS = 2**18  # (row, region) pairs that are predicted at a time
_DISTANCE_EPSILON = 1e-30  # prevents a division by 0 for a row at a center
# A row's leaf of the partition tree need not have the nearest center, but its expert was fitted to such rows. The
# averaging gate therefore replaces its squared distance by this fraction of the smallest one.
_LEAF_DISTANCE_FACTOR = 0.7


def check_dense_input(is_sparse: bool) -> None:
    """Raise DataError if `is_sparse`."""
    if is_sparse:
        raise DataError("local experts do not support sparse tables; make the table dense, or use a forest")


class RawBlockEncoder(BinEncoder):
    """Encodes a batch as bin indices together with the raw numeric values."""

    def encode(self, batch: Batch) -> RawBlock:
        """Return a block without targets and weights."""
        check_dense_input(batch.is_sparse)
        X_binned = super().encode(batch)
        return RawBlock(X_binned, np.empty(0), np.empty(0), extract_raw_values(self.schema, batch.numeric_values))


class StackingModel(NamedTuple):
    """The fitted weights of gate="stack". They depend only on a row's region."""

    neighbor_regions: Array  # int64[n_regions, k]: the region itself, and then its neighbors
    weights: Array  # float64[n_regions, k + 1]: of each of those regions' predictions, and of the region's mean


class ExpertMixture(Model):
    """The regions of a table, the experts of each region and the gate that combines them."""

    def __init__(
        self,
        metadata: ModelMetadata,
        regions: RegionPartition,
        expert_starts: Array,
        experts: Sequence[Expert],
        stacking_model: StackingModel | None = None,
        artifacts: TrainingArtifacts = EMPTY_ARTIFACTS,
    ) -> None:
        """`expert_starts` is int64[n_regions + 1]: each region's range of `experts`. A large region has several."""
        assert isinstance(metadata.params, ExpertParams)
        self.metadata = metadata
        self.artifacts = artifacts
        self.expert_params = metadata.params
        self.regions = regions
        self.expert_starts = expert_starts
        self.experts = experts
        self.stacking_model = stacking_model
        self.n_gated_regions = min(self.expert_params.effective_n_neighbors, len(regions))

    def __reduce__(self) -> tuple[type["ExpertMixture"], tuple[object, ...]]:
        """Pickle only the constructor's arguments, and no cached properties."""
        arguments = (self.metadata, self.regions, self.expert_starts, self.experts, self.stacking_model, self.artifacts)
        return ExpertMixture, arguments

    def __sizeof__(self) -> int:
        return sum(expert.n_bytes for expert in self.experts) + sum(array.nbytes for array in self.arrays.values())

    @property
    def n_traversals_per_row(self) -> int:
        return self.n_gated_regions * self._max_trees_per_region

    @cached_property
    def _max_trees_per_region(self) -> int:
        """An expert without trees counts as one tree."""
        tree_counts = [len(expert.model) if isinstance(expert.model, TreeEnsemble) else 1 for expert in self.experts]
        return int(np.add.reduceat(tree_counts, self.expert_starts[:-1]).max())

    @cached_property
    def encoder(self) -> RawBlockEncoder:
        return RawBlockEncoder(self.metadata.schema)

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays of the regions and the gate by Zarr array name. Their order is part of the fingerprint."""
        space = self.regions.distance_space
        arrays = self.regions.feature_encoder.arrays | {
            "space_columns": space.columns,
            "space_factors": space.factors,
            "space_projection": space.projection,
            "region_centers": self.regions.centers,
            "region_experts": self.expert_starts,
        }
        if self.stacking_model is not None:
            arrays["stack_neighbours"] = self.stacking_model.neighbor_regions
            arrays["stack_weights"] = self.stacking_model.weights
        return arrays

    @property
    def region_row_counts(self) -> Array:
        """int[n_regions]: the number of rows that each region's experts were fitted to."""
        return np.add.reduceat([expert.n_rows for expert in self.experts], self.expert_starts[:-1])

    @property
    def expert_names(self) -> list[str]:
        """The name of each expert's candidate, or "constant"."""
        candidate_names = [get_candidate_name(spec) for spec in self.expert_params.candidate_specs]
        return [
            "constant" if expert.candidate_index == CONSTANT_EXPERT_INDEX else candidate_names[expert.candidate_index]
            for expert in self.experts
        ]

    @cached_property
    def region_means(self) -> Array:
        """float64[n_regions, n_outputs]: the average `mean` of each region's experts."""
        means = []
        for region_index in range(len(self.regions)):
            expert_means = [self.experts[index].mean for index in self._get_expert_indices(region_index)]
            means.append(np.mean(expert_means, axis=0))
        return np.array(means)

    def _get_expert_indices(self, region_index: int) -> range:
        return range(self.expert_starts[region_index], self.expert_starts[region_index + 1])

    @cached_property
    def _linear_batch(self) -> LinearExpertBatch | None:
        """All linear experts, for a single kernel call, which is much faster than a call for each region."""
        if not any(isinstance(candidate, LinearExpertParams) for candidate in self.expert_params.candidates):
            return None
        feature_encoder = self.regions.feature_encoder
        equations = [expert.get_linear_equations(feature_encoder) for expert in self.experts]
        return build_linear_expert_batch(equations, self.expert_starts, feature_encoder)

    @cached_property
    def _is_unbatched(self) -> Array:
        """bool[n_experts]: the experts that are not in `_linear_batch`."""
        return np.array([self._linear_batch is None or not expert.is_linear for expert in self.experts])

    def predict_encoded(self, rows: RawBlock, /) -> Array:
        outputs = np.zeros((rows.n_rows, self.metadata.n_outputs))
        block_rows = max(_MAX_GATED_PAIRS // self.n_gated_regions, 1)
        for start in range(0, rows.n_rows, block_rows):
            block = rows.slice_rows(start, start + block_rows)
            block_outputs = outputs[start : start + block_rows]
            self._add_predictions(block, *self._apply_gate(block, block_outputs), block_outputs)
        return outputs

    def predict_with_region(self, region_index: int, block: RawBlock) -> Array:
        """Return one region's predictions, float64[n_rows, n_outputs], whether or not the rows belong to it."""
        outputs = np.zeros((block.n_rows, self.metadata.n_outputs))
        region_indices = np.full((block.n_rows, 1), region_index, np.int64)
        self._add_predictions(block, region_indices, np.ones((block.n_rows, 1)), outputs)
        return outputs

    def _apply_gate(self, block: RawBlock, outputs: Array) -> tuple[Array, Array]:
        """Return region indices and weights [n_rows, k]. Stacking also adds the weighted region mean to `outputs`."""
        if self.expert_params.gate == "average":
            return self._compute_distance_weights(block)
        region_indices = self.regions.assign_regions(block)
        if self.stacking_model is None:
            return region_indices[:, None], np.ones((block.n_rows, 1))
        neighbor_regions, weights = self.stacking_model
        outputs += weights[region_indices, -1:] * self.region_means[region_indices]
        return neighbor_regions[region_indices], weights[region_indices, :-1]

    def _compute_distance_weights(self, block: RawBlock) -> tuple[Array, Array]:
        """Weight each row's nearest regions by the inverse fourth power of their squared distances."""
        region_indices, distances = self.regions.find_nearest_regions(block, self.n_gated_regions)
        distances = distances.astype(np.float64).T + _DISTANCE_EPSILON  # [k, n_rows]
        if self.regions.tree is not None:
            distances[0] = distances.min(axis=0) * _LEAF_DISTANCE_FACTOR
        weights = np.square(np.square(distances[0] / distances))
        # The built-in `sum` adds in a fixed order, while that of `np.sum` depends on the shape.
        return region_indices, (weights / sum(weights)).T

    def _add_predictions(self, block: RawBlock, region_indices: Array, weights: Array, outputs: Array) -> None:
        """Add the weighted predictions of `region_indices[n_rows, k]` to `outputs`.

        The order of each row's sum does not depend on the other rows, so neither does its rounding.
        """
        feature_encoder = self.regions.feature_encoder
        region_indices = np.ascontiguousarray(region_indices)
        weights = np.ascontiguousarray(weights)
        if self._linear_batch is not None:
            add_linear_predictions(self._linear_batch, feature_encoder, block, region_indices, weights, outputs)
        if not self._is_unbatched.any():
            return

        # Sort the (row, region) pairs with a nonzero weight by region, so that each expert is called once.
        pair_indices = np.flatnonzero(weights)
        permutation, region_offsets = argsort_by_group(region_indices.reshape(-1)[pair_indices], len(self.regions))
        pair_indices = pair_indices[permutation]
        pair_rows = pair_indices // region_indices.shape[1]
        pair_weights = weights.reshape(-1)[pair_indices, None]
        for region_index in np.flatnonzero(np.diff(region_offsets)).tolist():
            pairs = slice(region_offsets[region_index], region_offsets[region_index + 1])
            expert_indices = self._get_expert_indices(region_index)
            for expert_index in expert_indices:
                if self._is_unbatched[expert_index]:
                    predictions = self.experts[expert_index].predict(feature_encoder, block, pair_rows[pairs])
                    outputs[pair_rows[pairs]] += pair_weights[pairs] / len(expert_indices) * predictions

    def fingerprint(self) -> str:
        """Return a SHA-256 digest of all that predictions depend on, except the state of external estimators."""
        components: list[ExpertModel] = [*self.arrays.values(), self.regions.tree]
        for expert in self.experts:
            components += [expert.mean, expert.prediction_bounds, expert.column_indices]
            components += [np.array(expert.candidate_index), expert.model]
        digest = hashlib.sha256(f"{self.expert_params.gate} {self.n_gated_regions}".encode())
        for component in components:
            if isinstance(component, TreeEnsemble):
                digest.update(component.fingerprint().encode())
            elif isinstance(component, np.ndarray):
                digest.update(component.tobytes())
        return digest.hexdigest()


class _RegionQuery(Query[ExpertMixture]):
    """The region index of each row."""

    series_name = "region"

    def __call__(self, model: ExpertMixture, rows: RawBlock) -> Array:
        return model.regions.assign_regions(rows)

    def create_empty_result(self, model: ExpertMixture) -> Array:
        return np.zeros(0, np.int64)


REGION_QUERY = _RegionQuery()
