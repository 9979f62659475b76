"""Queries: functions of a model that return a result for each row, such as probabilities, labels or leaf indices.

`predict.predict_source` runs any query over a table, and uses its estimates to size the batches and tasks. `explain/`
defines further queries, such as quantiles and SHAP values.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.model.base import Model
from daskforest.model.rotation import to_dense_binned
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.store.blocks import BinnedMatrix

ModelT = TypeVar("ModelT", bound=Model)

# A result of `Model.encoder`, whose type each model chooses. For a `TreeEnsemble` it is a `BinnedMatrix`.
EncoderOutput: TypeAlias = Any

_BIN_INDICES_PER_VALUE = 4  # uint16 bin indices in 8 bytes


class Query(Generic[ModelT]):
    """Returns class probabilities or target values, as float64[n_rows, n_outputs]. Subclasses return other results."""

    series_name = "probabilities"  # of the result as a pandas Series
    stage_name = "Predicting"  # for progress reports
    min_batch_rows = 1  # that justify the fixed cost of a call; `estimate_task_bytes` must include their memory

    def __call__(self, model: ModelT, rows: EncoderOutput, /) -> Array:
        """Return an array whose first axis is the rows."""
        return model.predict_encoded(rows)

    def create_empty_result(self, model: ModelT, /) -> Array:
        """Return the result for 0 rows, with the dtype and trailing dimensions of any other result."""
        return np.zeros((0, model.metadata.n_outputs))

    def get_output_labels(self, model: ModelT, /) -> Sequence[Any] | None:
        """Return a label for each value of one row's result in C order, or None if the values have no labels."""
        return model.metadata.classes.tolist()

    def count_values_per_row(self, model: ModelT, /) -> int:
        """Return the memory that the query needs for each row, in 8-byte values."""
        return model.metadata.n_outputs

    def estimate_task_bytes(self, model: ModelT, /) -> int:
        """Return the additional memory that a task needs, regardless of its number of rows."""
        return 0

    def estimate_traversals_per_row(self, model: ModelT, /) -> int:
        """Return the cost of one row, in traversals of one tree."""
        return model.n_traversals_per_row


class DecisionQuery(Query[ModelT]):
    """Returns the predicted class label, or the target values."""

    series_name = "prediction"

    def __call__(self, model: ModelT, rows: EncoderOutput) -> Array:
        return model.decode_outputs(model.predict_encoded(rows))

    def create_empty_result(self, model: ModelT) -> Array:
        return model.decode_outputs(super().create_empty_result(model))

    def get_output_labels(self, model: ModelT) -> Sequence[Any] | None:
        return model.metadata.schema.target.names


class LeafIndexQuery(Query):
    """Returns the node index of the row's leaf in each tree: int64[n_rows, n_trees], or [n_rows] for a single tree."""

    series_name = "leaves"

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        return self._squeeze_single_tree(model, model.apply(X_binned))

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        return self._squeeze_single_tree(model, np.zeros((0, len(model)), np.int64))

    def _squeeze_single_tree(self, model: TreeEnsemble, node_indices: Array) -> Array:
        return node_indices[:, 0] if model.metadata.params.is_single_tree else node_indices

    def get_output_labels(self, model: TreeEnsemble) -> None:
        return None

    def count_values_per_row(self, model: TreeEnsemble) -> int:
        return len(model)


class MarginQuery(Query):
    """Returns a boosted model's scores before they are converted to probabilities, as `decision_function` does."""

    series_name = "score"

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        return self.squeeze_margins(model.metadata.compute_margins(model.predict_raw(X_binned)))

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        return self.squeeze_margins(np.zeros((0, model.metadata.n_raw_outputs)))

    def squeeze_margins(self, margins: Array) -> Array:
        """Convert [n_rows, 1] to [n_rows], and return any other shape unchanged."""
        return margins[:, 0] if margins.shape[1] == 1 else margins


class BinIndexQuery(Query):
    """Returns the dense bin indices [n_rows, n_features]."""

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        return to_dense_binned(X_binned, model.metadata.schema.zero_bin_indices)

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        schema = model.metadata.schema
        return np.zeros((0, schema.n_features), schema.bin_dtype)

    def count_values_per_row(self, model: TreeEnsemble) -> int:
        return 1 + model.metadata.schema.n_features // _BIN_INDICES_PER_VALUE


OUTPUT_QUERY = Query[Model]()
DECISION_QUERY = DecisionQuery[Model]()
LEAF_INDEX_QUERY = LeafIndexQuery()
MARGIN_QUERY = MarginQuery()
BIN_INDEX_QUERY = BinIndexQuery()
