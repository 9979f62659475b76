"""`ingest`, which bins a table once so that many fits can use it."""

from __future__ import annotations

import numpy as np

from daskforest.core.params import BinningParams, TaskType, check_task, validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import CategoricalFeatures, ColumnLabels, TableLike, TargetLike, WeightsLike
from daskforest.estimators.docstring_entries import COMMON_PARAMETERS, TABLE_PARAMETERS
from daskforest.estimators.docstrings import complete_docstring
from daskforest.ingestion.binning import ingest_to_store
from daskforest.readers.file_options import FileOptions
from daskforest.readers.selection import ColumnRequest, format_column_label
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import configure_device, create_default_runner
from daskforest.store.binned import BinnedStore


@complete_docstring(COMMON_PARAMETERS | TABLE_PARAMETERS)
def ingest(
    data: TableLike,
    y: TargetLike | None = None,
    *,
    store: LocationLike,
    target: ColumnLabels = (),
    weight: str | None = None,
    sample_weight: WeightsLike | None = None,
    task: TaskType | None = None,
    drop: ColumnLabels = (),
    max_bins: int | None = None,
    binning: str | None = None,
    categorical_features: CategoricalFeatures = None,
    keep_raw: bool = False,
    options: FileOptions | None = None,
    n_jobs: int | None = None,
    memory_limit: str | int | None = None,
    work_dir: LocationLike | None = None,
    device: str = "cpu",
) -> BinnedStore:
    """Bin a table into a Zarr store, on the active Dask Client if there is one.

    Bins do not depend on a seed, so fitting the store gives the same model as fitting the table.

    Parameters
    ----------
    data : table
        An array, a dataframe, a sparse matrix, a Dask collection, or one or more paths, globs or URLs.
    y : array-like of shape (n_rows,) or (n_rows, n_targets), or None
        The target, if it is not a column of `data`. Pass either `y` or `target`.
    store : path or URL
        The directory to write. An existing store is replaced atomically.
    target : column name or list of column names
        The target columns of `data`.
    weight : str or None
        The column of `data` that contains the row weights. Pass either `weight` or `sample_weight`.
    task : str or None
        "classification" or "regression". With None, a store with an integer target can be used for both.
    drop : column name or list of column names
        The columns of `data` to ignore.
    keep_raw : bool
        Whether to store the raw numeric values too, at 8 bytes each. Local experts and the oblique splits of evolved
        trees require them.
    options : FileOptions or None
        How to parse text files. None uses the defaults of `FileOptions`.

    Returns
    -------
    BinnedStore
        The store, to pass as `X` to `fit`. `BinnedStore(store)` opens it again later.

    Examples
    --------
    >>> import tempfile
    >>> from daskforest import DecisionTreeClassifier, ingest
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     store = ingest([[0], [1]], ["a", "b"], store=f"{directory}/table.zarr")
    ...     model = DecisionTreeClassifier().fit(store)
    >>> model.predict([[1]]).tolist()
    ['b']
    """
    check_task(task)
    validate_parameter("keep_raw", keep_raw, isinstance(keep_raw, bool | np.bool_), "True or False")
    return ingest_to_store(
        Inputs(data, y, sample_weight, options or FileOptions()),
        store,
        ColumnRequest(_list_column_names(target), weight, categorical_features, _list_column_names(drop)),
        BinningParams(max_bins, binning, categorical_features),
        task,
        configure_device(create_default_runner(n_jobs, memory_limit, work_dir), device),
        keep_raw,
    )


def _list_column_names(labels: ColumnLabels) -> list[str]:
    if isinstance(labels, str | int):
        labels = [labels]
    return [format_column_label(label) for label in labels]
