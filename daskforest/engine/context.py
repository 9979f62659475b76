"""`TreeContext`: a tree learner's parameters and rows, converted to the form that the kernels take.

A *variant* is one of several parameter sets that read the same rows and draw the same bootstrap samples, so that one
task or level pass can grow trees for all of them. Only the parameter search uses more than one.

A *bin transform* converts a table's bin indices to those that the trees read; see `feature_transform`.

*Fixed-point targets* are regression targets that are centered, multiplied by `2**scale_bits` and rounded to int64. Sums
of them do not depend on the order of the rows.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import numpy as np

from daskforest.core.dtypes import CRITERIA, SQUARED_ERROR, Array, DenseOrSparseView, DenseView, SplitConfig
from daskforest.core.schema import ColumnType, Schema
from daskforest.engine.weighting import SampleWeighting
from daskforest.ingestion.bin_edges import estimate_bin_values
from daskforest.kernels.common.bootstrap import draw_bootstrap_sample, is_bootstrap_sample_empty
from daskforest.kernels.common.hashing import derive_key
from daskforest.kernels.common.partitioning import transpose_view
from daskforest.model.encoder import create_binned_view
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_params import TreeParams
from daskforest.store.blocks import BinnedMatrix, BinnedTable, Block, count_blocks

BinTransform = Callable[[BinnedMatrix], BinnedMatrix]
ValueT = TypeVar("ValueT")

_SUM_BITS = 61  # the other bits of an int64 are for the sign, and for centering a sum on its node's mean

_TREES_SALT = 0  # of the seed
_ROOT_SALT = 0  # of a tree's key
_FIRST_BOOTSTRAP_SALT = 1  # of a tree's key; each redraw of an empty sample takes the next salt
_MIN_DRAWS_NEVER_EMPTY = 50  # a bootstrap sample that expects this many draws is empty with a probability below 1e-21

# The cap on `max_features` for a table that is nearly all zeros. See `_compute_candidate_limits`.
_MAX_CAPPED_DENSITY = 0.02
_NONZERO_CANDIDATES_PER_ROW = 0.15
_MIN_CAPPED_CANDIDATES = 64

# With this many edges, a random threshold is drawn uniformly by value. With fewer, a draw by bin index lands in a wide
# empty interval often enough.
_MIN_EDGES_DRAWN_BY_VALUE = 16


class TreeSeeds(NamedTuple):
    """Everything that distinguishes one tree from the others of its context."""

    bootstrap_key: int
    root_key: int
    variant_index: int


class SubtreeRoot(NamedTuple):
    """The node from which a subtree is grown locally."""

    key: int
    depth: int
    tree_weight: int | None  # the weight of the whole tree; None if the node is its root, which has that weight
    variant_index: int


class ForestVariant(NamedTuple):
    """The parameters of one variant, for the model and for the kernels."""

    metadata: TreeMetadata
    split_config: SplitConfig


class KernelRows(NamedTuple):
    """A block in the layouts that the kernels take. It is nested tuples of arrays so that Dask can measure its size."""

    by_row: DenseOrSparseView
    by_column: DenseOrSparseView  # faster for large nodes
    labels: Array  # uint16[n_rows]: class indices, all zero for regression
    sampling_rates: Array  # from `SampleWeighting.compute_sampling_rates`

    def make_writable(self) -> "KernelRows":
        """Copy any read-only array."""
        return make_writable(self)


def make_writable(value: ValueT) -> ValueT:
    """Return `value` with a copy of each read-only array, including those in nested NamedTuples.

    Arrays from the network can be read-only, which is a separate type in Numba.
    """
    if isinstance(value, tuple):
        return type(value)(*map(make_writable, value))
    if isinstance(value, np.ndarray):
        return cast(ValueT, np.require(value, requirements="W"))
    return value


def create_row_and_column_views(
    X_binned: BinnedMatrix,
    targets: Array,
    schema: Schema,
    with_columns: bool = True,
    column_buffer: Array | None = None,
) -> tuple[DenseOrSparseView, DenseOrSparseView]:
    """Return a row-major and a column-major view of `X_binned` and its fixed-point `targets`.

    A sparse matrix has one view for both, which includes an index by column if `with_columns` is true.

    A dense matrix can have additional columns after the features. Its transpose overwrites `column_buffer`, if given,
    which must be the `bin_indices` of the column-major view from an earlier call with at least as many rows.
    """
    by_row = create_binned_view(X_binned, targets, schema, with_columns)
    if not isinstance(X_binned, np.ndarray):
        return by_row, by_row
    n_rows = len(X_binned)
    if column_buffer is None:
        column_buffer = np.empty(schema.n_features * n_rows, X_binned.dtype)
    by_column = DenseView(column_buffer, 1, n_rows, targets)
    transpose_view(n_rows, schema.n_features, by_row, by_column)
    return by_row, by_column


def get_node_weight(node_statistics: Array, config: SplitConfig) -> int:
    """Return the sum of the sample counts in a node."""
    return int(node_statistics[0] if config.criterion == SQUARED_ERROR else node_statistics.sum())


class TreeContext:
    """The read-only input of every task that grows trees. It holds no rows, so its pickle is small.

    `metadata` and `split_config` are those of `variants[0]`.
    """

    def __init__(
        self,
        schema: Schema,
        n_rows: int,
        params: TreeParams,
        seed: int,
        warm_start_metadata: TreeMetadata | None = None,
        variant_params: Sequence[TreeParams] = (),
        compute_block_weights: Callable[[int, Block], Array] | None = None,
    ) -> None:
        """`schema` describes the rows as the trees read them, after any bin transform.

        `variant_params` are the variants after the first, and must have the same sampling parameters as `params`.
        `compute_block_weights(first_row, block)` returns weights that replace those of the block.
        """
        schema.target.check_task(params.task)
        self.weighting = SampleWeighting(schema, n_rows, params)
        scale_bits = 0
        if params.is_regression:
            scale_bits = _SUM_BITS - schema.target.deviation_bits - self.weighting.max_sample_count.bit_length()
            if warm_start_metadata is not None:  # the earlier leaves can lose precision, but cannot gain any
                scale_bits = min(scale_bits, warm_start_metadata.scale_bits)
        metadata = TreeMetadata(schema, params, seed, n_rows, scale_bits, self.weighting.weight_bits)
        is_categorical = schema.column_types[schema.feature_columns] == ColumnType.CATEGORY
        self.variants = [
            _create_variant(replace(metadata, params=tree_params), self.weighting, is_categorical)
            for tree_params in (params, *variant_params)
        ]
        self.metadata, self.split_config = self.variants[0]
        self._compute_block_weights = compute_block_weights
        self._bin_transform: BinTransform | None = None

    @property
    def schema(self) -> Schema:
        """The schema of the rows as the trees read them."""
        return self.metadata.schema

    @property
    def n_targets(self) -> int:
        """The number of regression targets, or 0 for classification."""
        return self.metadata.n_outputs if self.metadata.params.is_regression else 0

    @property
    def needs_rows_for_seeds(self) -> bool:
        """Whether `derive_tree_seeds` reads the table, for the weights that decide if a bootstrap sample is empty."""
        return self._can_draw_empty_sample and not self.weighting.is_uniform

    @property
    def _can_draw_empty_sample(self) -> bool:
        n_draws = self.weighting.n_draws
        return n_draws is not None and 0 < n_draws < _MIN_DRAWS_NEVER_EMPTY

    def with_bin_transform(self, bin_transform: BinTransform | None) -> "TreeContext":
        """Return a shallow copy for a table whose bin indices `bin_transform` converts to those of `schema`."""
        context = copy(self)
        context._bin_transform = bin_transform
        return context

    def prepare_block(self, first_row: int, block: Block) -> Block:
        """Apply the bin transform and the replacement weights to the block of the table that starts at `first_row`."""
        X_binned = block.X_binned if self._bin_transform is None else self._bin_transform(block.X_binned)
        if self._compute_block_weights is None:
            return block._replace(X_binned=X_binned)
        return block._replace(X_binned=X_binned, weights=self._compute_block_weights(first_row, block))

    def derive_tree_seeds(self, tree_index: int, table: BinnedTable | None, variant_index: int = 0) -> TreeSeeds:
        """Return a tree's seeds, which do not depend on the number of trees. An empty bootstrap sample is redrawn.

        `table` can be None unless `needs_rows_for_seeds`.
        """
        tree_key = derive_key(derive_key(self.metadata.seed, _TREES_SALT), tree_index)
        salt = _FIRST_BOOTSTRAP_SALT
        while self._is_sample_empty(derive_key(tree_key, salt), table):
            salt += 1
        return TreeSeeds(derive_key(tree_key, salt), derive_key(tree_key, _ROOT_SALT), variant_index)

    def _is_sample_empty(self, bootstrap_key: int, table: BinnedTable | None) -> bool:
        if not self._can_draw_empty_sample:
            return False
        if self.weighting.is_uniform:
            return is_bootstrap_sample_empty(self.weighting.sampler, bootstrap_key, self.metadata.n_rows)
        assert table is not None
        for block_index in range(count_blocks(table)):
            first_row = block_index * table.block_rows
            block = self.prepare_block(first_row, table.read_block(block_index))
            rows = KernelRows(None, None, self.get_class_indices(block), self.weighting.compute_sampling_rates(block))
            packed_samples = np.empty(block.n_rows + 1, np.int64)
            if self.draw_bootstrap_sample(bootstrap_key, first_row, rows, packed_samples):
                return False
        return True

    def draw_bootstrap_sample(self, bootstrap_key: int, first_row: int, rows: KernelRows, packed_samples: Array) -> int:
        """Write the in-bag `rows` to `packed_samples`, and return their number. `rows` start at `first_row`."""
        return draw_bootstrap_sample(
            self.weighting.sampler, bootstrap_key, first_row, rows.labels, rows.sampling_rates, packed_samples
        )

    def get_class_indices(self, block: Block) -> Array:
        """Return uint16[n_rows], all zero for regression."""
        return np.zeros(block.n_rows, np.uint16) if self.n_targets else block.target

    def get_target_values(self, block: Block) -> Array:
        """Return float64[n_rows, n_targets] for regression, even if the table stores its target as classes."""
        classes = self.schema.target.classes
        return block.target if classes is None else classes.astype(np.float64)[block.target, None]

    def get_true_targets(self, block: Block) -> Array:
        """Return what predictions are scored against: target values, or int64 class indices."""
        return self.get_target_values(block) if self.n_targets else block.target.astype(np.int64)

    def compute_fixed_point_targets(self, block: Block) -> Array:
        """Return the `targets` of a view: int64[n_rows * n_targets] in row-major order, empty for classification."""
        if not self.n_targets:
            return np.empty(0, np.int64)
        values = self.get_target_values(block) - np.array(self.schema.target.centers)
        if len(block.weights):  # `scale_bits` ignores rows of weight 0, so their targets could overflow
            values[block.weights == 0] = 0
        np.ldexp(values, self.metadata.scale_bits, out=values)
        np.rint(values, out=values)
        return values.astype(np.int64).reshape(-1)

    def build_kernel_rows(self, block: Block, column_buffer: Array | None = None) -> KernelRows:
        """Convert a result of `prepare_block`. `create_row_and_column_views` describes `column_buffer`."""
        targets = self.compute_fixed_point_targets(block)
        views = create_row_and_column_views(block.X_binned, targets, self.schema, column_buffer=column_buffer)
        return KernelRows(*views, self.get_class_indices(block), self.weighting.compute_sampling_rates(block))


def _create_variant(metadata: TreeMetadata, weighting: SampleWeighting, is_categorical: Array) -> ForestVariant:
    schema = metadata.schema
    params = metadata.params
    with np.errstate(over="ignore"):  # impurity is in squared units of the fixed-point targets
        min_impurity_decrease = float(np.ldexp(float(params.min_impurity_decrease), 2 * metadata.scale_bits))
    max_features, features_per_row = _compute_candidate_limits(params, schema)
    bin_values, bin_value_starts = _tabulate_bin_values(schema, params)
    split_config = SplitConfig(
        criterion=CRITERIA[params.criterion],
        n_statistics=metadata.n_statistics,
        max_features=max_features,
        features_per_row=features_per_row,
        max_depth=params.effective_max_depth,
        min_samples_split=params.resolve_min_samples_split(metadata.n_rows),
        min_samples_leaf=params.resolve_min_samples_leaf(metadata.n_rows),
        row_weight=weighting.row_weight,
        min_weight_fraction=float(params.min_weight_fraction_leaf),
        is_random=params.splitter == "random",
        min_impurity_decrease=min_impurity_decrease,
        has_categories=bool(schema.categories),
        max_n_bins=schema.max_n_bins,
        n_bins=schema.n_bins,
        is_categorical=is_categorical,
        bin_values=bin_values,
        bin_value_starts=bin_value_starts,
    )
    return ForestVariant(metadata, split_config)


def _compute_candidate_limits(params: TreeParams, schema: Schema) -> tuple[int, float]:
    """Return the maximum number of features that a node evaluates: in total, and per row of the node.

    Constant features do not count toward `max_features`. On a table that is nearly all zeros, that would make "sqrt"
    and "log2" far greedier than intended, so they are capped at a fixed number of nonzero values per row.
    """
    max_features = params.resolve_max_features(schema.n_columns)
    if not isinstance(params.max_features, str) or schema.density > _MAX_CAPPED_DENSITY:
        return max_features, float(max_features)
    cap = max(_MIN_CAPPED_CANDIDATES, int(_NONZERO_CANDIDATES_PER_ROW / schema.density))
    max_features = min(max_features, cap)
    return max_features, max_features * schema.density


def _tabulate_bin_values(schema: Schema, params: TreeParams) -> tuple[Array, Array]:
    """Return `SplitConfig.bin_values` and `SplitConfig.bin_value_starts`, which only the random splitter reads."""
    if params.splitter != "random":
        return np.empty(0), np.empty(0, np.int64)
    edge_counts = np.diff(schema.edge_offsets)
    is_drawn_by_value = edge_counts >= _MIN_EDGES_DRAWN_BY_VALUE
    bin_values = [
        estimate_bin_values(schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]])
        for feature in np.flatnonzero(is_drawn_by_value).tolist()
    ]
    value_counts = np.where(is_drawn_by_value, edge_counts + 1, 0)
    return np.concatenate([np.empty(0), *bin_values]), np.append(0, np.cumsum(value_counts))
