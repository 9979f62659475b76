"""Draw the rotations of a rotation ensemble. `model/rotation.py` applies them.

Rotation reads bin indices, not raw values. Each bin of a rotated feature is replaced by a standardized *bin value*, the
row of bin values is multiplied by a random orthogonal matrix, and the products are binned again. Each rotation has its
own edges for that, which are computed from a sample of the table. In shapes, d is the number of rotated features.
"""

import math
from dataclasses import replace

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.errors import DataError
from daskforest.core.schema import ColumnType, Schema
from daskforest.engine.bin_counts import BinCounts, compute_bin_offsets
from daskforest.ingestion.bin_edges import estimate_bin_values
from daskforest.ingestion.table_shape import TableShape
from daskforest.kernels.common.hashing import derive_key
from daskforest.kernels.ingest.boundaries import BINS_PER_QUOTA
from daskforest.kernels.ingest.rotation import draw_rotation
from daskforest.model.rotation import MAX_ROTATED_FEATURES, Rotations
from daskforest.runtime.resources import MAX_PENDING_TASKS_PER_THREAD
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import create_task

_ROTATIONS_SALT = 1  # of the seed; the trees use 0

_SAMPLED_ROWS_PER_BIN = 8
_MIN_SAMPLED_BINS = 255  # the sample is sized for at least this many bins
_MAX_SAMPLED_VALUES = 2**23

_WINSORIZED_FRACTION = 1 / 256  # of the rows at each end, which are clipped so that they cannot inflate the variance
_MAX_STANDARD_SCORE = 2.0**20

_TASK_SIZE = 2**21  # bounds both the values that a task rotates and the bytes of its result
_FLOAT32_BYTES = 4
_RESULT_COPIES = 2
_MATRIX_COPIES = 3  # in a task, including temporary arrays
_SAMPLED_VALUE_BYTES = 5  # a bin index and a rotated float32


def select_rotated_features(schema: Schema) -> Array:
    """Return the indices of the numeric features with three or more bins. One with two is effectively categorical."""
    if schema.n_features > MAX_ROTATED_FEATURES:
        raise DataError(
            f"rotations take at most {MAX_ROTATED_FEATURES:,} columns that vary, and this table has "
            f"{schema.n_features:,}; reduce the number of columns, or use a random forest"
        )
    is_numeric = schema.column_types[schema.feature_columns] != ColumnType.CATEGORY
    edge_counts = np.diff(schema.edge_offsets)
    return np.flatnonzero(is_numeric & (edge_counts > 1))


def compute_rotation_sample_size(schema: Schema, n_rows: int) -> int:
    """Return the number of rows from which each rotation's edges are computed.

    The rows are distinct, so a frequent row cannot occupy several quantiles.
    """
    preferred_rows = _SAMPLED_ROWS_PER_BIN * max(schema.max_bins, _MIN_SAMPLED_BINS)
    return min(n_rows, preferred_rows, _MAX_SAMPLED_VALUES // schema.n_features)


def compute_rotated_shape(
    shape: TableShape, schema: Schema, n_rotations: int, max_bins: int, n_threads: int
) -> TableShape:
    """Return the largest shape of the rotated table, in which every rotated feature adds a missing-value indicator."""
    n_rotated = len(select_rotated_features(schema))
    max_n_bins = max(shape.max_n_bins, max_bins + 1)
    # The arrays of `Rotations`: the bin values, and each rotation's matrix and edges.
    result_bytes = _FLOAT32_BYTES * n_rotated * (max_n_bins + n_rotations * (n_rotated + max_bins))
    matrix_bytes = _MATRIX_COPIES * _FLOAT32_BYTES * n_rotated**2
    sample_bytes = _SAMPLED_VALUE_BYTES * n_rotated * compute_rotation_sample_size(schema, shape.n_rows)
    thread_bytes = matrix_bytes + sample_bytes + MAX_PENDING_TASKS_PER_THREAD * _TASK_SIZE
    return shape._replace(
        n_features=shape.n_features + n_rotated,
        bin_index_bytes=1 if max_n_bins <= 2**8 else 2,
        max_n_bins=max_n_bins,
        n_entries=None,
        source_row_bytes=shape.row_bytes,
        rotation_bytes=result_bytes + n_threads * thread_bytes,
    )


def draw_rotations(
    schema: Schema, bin_counts: BinCounts, seed: int, n_rotations: int, max_bins: int, runner: Runner
) -> Rotations:
    """Draw the matrices and compute their edges, in parallel. Rotation i does not depend on `n_rotations`."""
    features = select_rotated_features(schema)
    n_rotated = len(features)
    missing_counts = bin_counts.counts[compute_bin_offsets(schema)[features] + MISSING_BIN]
    rotations = Rotations(
        features,
        features[missing_counts > 0],
        _compute_bin_values(schema, features, bin_counts.counts),
        np.empty((n_rotations, n_rotated, n_rotated), np.float32),
        np.empty((n_rotations, n_rotated, max_bins - 1), np.float32),
    )
    if not n_rotated:
        return rotations
    keys = [derive_key(derive_key(seed, _ROTATIONS_SALT), index) for index in range(n_rotations)]
    values_per_rotation = n_rotated * len(bin_counts.sample_rows)
    bytes_per_rotation = _RESULT_COPIES * _FLOAT32_BYTES * n_rotated * (n_rotated + max_bins)
    rotations_per_task = max(1, _TASK_SIZE // max(values_per_rotation, bytes_per_rotation))
    stage = runner.start_stage("Drawing rotations", n_rotations)
    n_drawn = 0

    def store_group(group: Rotations) -> None:
        nonlocal n_drawn
        rotations.matrices[n_drawn : n_drawn + len(group)] = group.matrices
        rotations.edges[n_drawn : n_drawn + len(group)] = group.edges
        n_drawn += len(group)
        stage.advance(len(group))

    template_task = runner.broadcast_value(rotations.slice_rotations(0, 0))
    sample_task = runner.broadcast_value(bin_counts.sample_rows)
    tasks = (
        create_task(_draw_rotation_group, template_task, sample_task, keys=keys[start : start + rotations_per_task])
        for start in range(0, n_rotations, rotations_per_task)
    )
    runner.stream_results(tasks, store_group)
    return rotations


def _compute_bin_values(schema: Schema, features: Array, counts: Array) -> Array:
    """Return float32[d, max_n_bins], given `BinCounts.counts`. A missing value gets 0, which is the mean."""
    bin_offsets = compute_bin_offsets(schema)
    bin_values = np.zeros((len(features), schema.max_n_bins), np.float32)
    for index, feature in enumerate(features.tolist()):
        edges = schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]]
        n_value_bins = len(edges) + 1
        first_bin = bin_offsets[feature] + 1  # after the bin for missing values
        bin_values[index, 1 : 1 + n_value_bins] = _standardize_bins(edges, counts[first_bin : first_bin + n_value_bins])
    return bin_values


def _standardize_bins(edges: Array, counts: Array) -> Array:
    """Return each bin's typical value, in winsorized standard deviations from the winsorized mean."""
    values = estimate_bin_values(edges)
    if not counts.any():
        return values
    fractions = counts / counts.sum()
    low, high = values[np.searchsorted(fractions.cumsum(), [_WINSORIZED_FRACTION, 1 - _WINSORIZED_FRACTION])]
    if low == high:
        low, high = values[0], values[-1]
    with np.errstate(over="ignore"):
        values = (values - low) / (high - low)
        winsorized = values.clip(0, 1)
        mean = math.fsum(winsorized * fractions)
        standard_deviation = math.sqrt(math.fsum(np.square(winsorized - mean) * fractions)) or 1.0
        return ((values - mean) / standard_deviation).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)


def _draw_rotation_group(template: Rotations, sample_rows: Array, keys: list[int]) -> Rotations:
    """Return `template`, which has no rotations, with a matrix and its edges for each key."""
    n_rotated, n_edges = template.edges.shape[1:]
    matrices = np.zeros((len(keys), n_rotated, n_rotated), np.float32)
    edges = np.full((len(keys), n_rotated, n_edges), np.inf, np.float32)
    sample_rows = np.require(sample_rows, requirements="W")  # a read-only array is a separate type in Numba
    for key, matrix, padded_edges in zip(keys, matrices, edges, strict=True):
        draw_rotation(key, np.empty((2, n_rotated), np.float32), matrix)
        rotated_sample = template.rotate_features(sample_rows, matrix)
        rotated_sample.sort()
        rotated_edges = _compute_rotated_edges(rotated_sample, matrix, template.bin_values, n_edges + 1)
        padded_edges[:, : rotated_edges.shape[1]] = rotated_edges
    return replace(template, matrices=matrices, edges=edges)


def _compute_rotated_edges(sorted_sample: Array, matrix: Array, bin_values: Array, max_bins: int) -> Array:
    """Return [d, at most max_bins - 1] edges: quantiles of `sorted_sample` [d, n_rows], and more for its tails.

    The sample misses rare rows, so each tail extends as far as the extreme bin of any one feature can move a row.
    """
    n_rows = sorted_sample.shape[1]
    tail_quota = (max_bins + 1) // BINS_PER_QUOTA if n_rows > max_bins else 0
    n_tail_edges = 1 << (tail_quota.bit_length() - 1) if tail_quota else 0  # rounded down to a power of two
    n_quantile_bins = min(max_bins - 2 * n_tail_edges, n_rows)
    ranks = np.arange(1, n_quantile_bins) * n_rows // n_quantile_bins
    edges = (sorted_sample[:, ranks - 1] + sorted_sample[:, ranks]) / 2
    if n_tail_edges:
        minima = sorted_sample[:, 0]
        maxima = sorted_sample[:, -1]
        for extreme_values in (bin_values.min(axis=1), bin_values.max(axis=1)):
            shifts = matrix * extreme_values
            minima = np.minimum(minima, shifts.min(axis=1))
            maxima = np.maximum(maxima, shifts.max(axis=1))
        medians = sorted_sample[:, n_rows // 2]
        lower_edges = _compute_tail_edges(medians, edges[:, 0], minima, n_tail_edges)
        upper_edges = _compute_tail_edges(medians, edges[:, -1], maxima, n_tail_edges)
        edges = np.sort(np.hstack([lower_edges, edges, upper_edges], dtype=np.float32))
    return edges + 0  # converts -0.0 to 0.0, because a sort can leave the two in either order


def _compute_tail_edges(medians: Array, starts: Array, ends: Array, n_edges: int) -> Array:
    """Return [d, n_edges] edges from `starts` toward `ends`, at geometrically growing distances from `medians`.

    `n_edges` is a power of two, so that the n-th root needs only `sqrt`, which rounds identically on every platform.
    """
    distances = starts.astype(np.float64) - medians
    ratios = np.divide(ends - medians, distances, out=np.ones(len(distances)), where=distances != 0).clip(min=1)
    for _ in range(n_edges.bit_length() - 1):
        ratios = np.sqrt(ratios)
    factors = np.cumprod(np.repeat(ratios[:, None], n_edges, axis=1), axis=1) / np.sqrt(ratios)[:, None]
    return medians[:, None] + distances[:, None] * factors
