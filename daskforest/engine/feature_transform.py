"""The conversion from a binned table's bin indices to those that the trees read.

It is the identity, a coarsening (see `coarsening`) or a set of rotations (see `rotations`). It is applied to each block
as that is read, so one binned table serves models with different `max_bins` or rotations.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from daskforest.core.schema import Schema
from daskforest.engine.bin_counts import BinCounts, compute_bin_counts
from daskforest.engine.coarsening import BinCoarsener
from daskforest.engine.context import BinTransform, TreeContext
from daskforest.engine.rotations import compute_rotation_sample_size, draw_rotations, select_rotated_features
from daskforest.engine.scan import TableScan
from daskforest.model.metadata import TreeMetadata
from daskforest.model.rotation import Rotations
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.runner import Runner
from daskforest.store.blocks import BinnedTable, InMemoryTable

# The memory of a coarsener and its schema: a multiple of the bytes of the edges, and some bytes for each feature.
_COARSENER_EDGE_COPIES = 2
_COARSENER_FEATURE_BYTES = 32


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """The features of one model. At most one of `coarsener` and `rotations` is set."""

    schema: Schema  # by which the model bins raw values
    tree_schema: Schema  # of the bin indices that the trees read; it differs from `schema` only with rotations
    coarsener: BinCoarsener | None = None
    rotations: Rotations | None = None

    @classmethod
    def from_schema(cls, schema: Schema) -> "FeatureTransform":
        """Return the identity transform of a table."""
        return cls(schema, schema)

    @property
    def n_bytes(self) -> int:
        """An estimate of the memory that the transform needs in addition to the table's schema."""
        if self.rotations is not None:
            return self.rotations.n_bytes + self.tree_schema.bin_edges.nbytes
        if self.coarsener is None:
            return 0
        return _COARSENER_EDGE_COPIES * self.schema.bin_edges.nbytes + _COARSENER_FEATURE_BYTES * self.schema.n_features

    def build_model_metadata(self, tree_metadata: TreeMetadata) -> TreeMetadata:
        """Convert the metadata of a `TreeContext` to that of the model, whose input is raw values."""
        return replace(tree_metadata, schema=self.schema, rotations=self.rotations)

    def get_bin_transform(self, rotation_index: int) -> BinTransform | None:
        """Return the function to apply to the table's bin indices, or None for the identity.

        It holds only the requested rotation, which minimizes the data sent to a worker.
        """
        if self.rotations is None:
            return self.coarsener
        rotation = self.rotations.slice_rotations(rotation_index, rotation_index + 1)
        return partial(
            rotation.rotate_and_bin,
            rotation_index=0,
            zero_bin_indices=self.schema.zero_bin_indices,
            bin_dtype=self.tree_schema.bin_dtype,
        )


class FeatureTransformFactory:
    """Creates the transforms of one table for one learner. It counts the table's bins at most once, on first need."""

    def __init__(self, table: BinnedTable, params: TreeParams, runner: Runner) -> None:
        self._table = table
        self._params = params
        self._runner = runner.local_runner if isinstance(table, InMemoryTable) else runner

    @cached_property
    def _bin_counts(self) -> BinCounts:
        schema = self._table.schema
        n_rows = self._table.n_rows
        hashed_features = select_rotated_features(schema) if self._params.has_rotations else np.empty(0, np.int64)
        scan = TableScan(self._table, TreeContext(schema, n_rows, self._params, seed=0), self._runner)
        sample_size = max(compute_rotation_sample_size(schema, n_rows), 1)
        return compute_bin_counts(scan, hashed_features, sample_size)

    def create_transform(self, max_bins: int | None, seed: int, n_rotations: int) -> FeatureTransform:
        """Return the transform for a model. `max_bins` defaults to the table's.

        With rotations, `max_bins` applies to the rotated features, and otherwise to the table's features.
        """
        schema = self._table.schema
        max_bins = max_bins or schema.max_bins
        if self._params.has_rotations:
            rotations = draw_rotations(schema, self._bin_counts, seed, n_rotations, max_bins, self._runner)
            return FeatureTransform(schema, rotations.build_tree_schema(schema), rotations=rotations)
        if max_bins >= schema.max_bins:
            return FeatureTransform.from_schema(schema)
        coarsener = BinCoarsener(schema, self._bin_counts.counts, max_bins)
        return FeatureTransform(coarsener.schema, coarsener.schema, coarsener)
