"""Type aliases for the arguments and results of the Python API."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from numpy.typing import ArrayLike

from daskforest.core.dtypes import Array
from daskforest.core.paths import LocationLike
from daskforest.store.binned import BinnedStore

# A Dask array, dataframe or series. The classes cannot be named here, because only `runtime/` imports Dask.
DaskCollection: TypeAlias = Any

# The argument X: any table of docs/tables.md. `ArrayLike` includes Zarr arrays and Polars frames.
TableLike: TypeAlias = (
    ArrayLike
    | pd.DataFrame
    | pa.Table
    | scipy.sparse.sparray
    | scipy.sparse.spmatrix
    | DaskCollection
    | LocationLike
    | Sequence[LocationLike]
    | BinnedStore
)

# The argument y: [n_rows] class labels or numbers, or [n_rows, n_targets] numbers.
TargetLike: TypeAlias = ArrayLike | pd.Series | pd.DataFrame | DaskCollection

# The argument sample_weight: [n_rows] non-negative numbers.
WeightsLike: TypeAlias = ArrayLike | pd.Series | DaskCollection

# A result with one entry per row: a lazy Dask collection if X is one, and otherwise a NumPy array.
Prediction: TypeAlias = Array | DaskCollection

RandomStateLike: TypeAlias = int | np.random.RandomState | None
ClassWeight: TypeAlias = str | Mapping[Any, float] | None  # "balanced", or a weight for each class label
CategoricalFeatures: TypeAlias = Collection[Hashable] | None  # column names, column indices or a boolean mask
OutOfBagScore: TypeAlias = bool | Callable[[Array, Array], float]  # the function takes (y_true, y_pred)
ColumnLabels: TypeAlias = str | int | Sequence[Hashable]  # one column or several
