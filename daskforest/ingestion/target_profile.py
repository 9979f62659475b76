"""Summarize the targets and the sample weights, in both passes of ingestion.

In the profiling pass, `TargetProfiler` determines the classes, the range of the weights and each numeric target's
*center*, which is its median in the sample. In the binning pass, `TargetSums` totals the weights by class and bounds
the *deviations*, `|target - center|`. That bound sets the scale of the fixed-point targets that trees are trained on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.batch import Batch
from daskforest.core.dtypes import MAX_CLASSES, Array
from daskforest.core.errors import DataError
from daskforest.core.schema import Schema, TargetSchema, WeightSummary, describe_target
from daskforest.readers.columns import is_text

_MIN_EXPONENT = -1074  # the base-2 exponent of the smallest positive float64
_N_EXPONENTS = 2100  # covers the whole float64 range
_MAX_TARGET_MAGNITUDE = 1e300
_RESOLVED_BITS = 50  # fixed-point targets resolve about 2**-56 of the total deviation
_WEIGHTED_RESOLVED_BITS = 38  # fractional weights use some of the bits
_OUTLIER_SEPARATION_BITS = 12
_WEIGHT_BITS = 30  # the precision of the largest weight in fixed point, in which sums do not depend on their order


def _stack_targets(targets: Sequence[pa.Array]) -> Array:
    """Return float64[n_rows, n_targets]."""
    return np.column_stack([target.to_numpy(zero_copy_only=False) for target in targets]).astype(np.float64, copy=False)


def _has_fractional_values(target: pa.Array) -> bool:
    return pa.types.is_floating(target.type) and pc.not_equal(target, pc.floor(target)).true_count > 0


class _BatchWeightRange(NamedTuple):
    min_weight: float
    max_weight: float
    is_integer: bool


class TargetProfiler:
    """Collect the class labels, a sample of the targets and the range of the weights in one row range."""

    def __init__(self, collects_classes: bool) -> None:
        # None for regression, and once the targets turn out fractional, multi-output or too numerous.
        self.classes: set[str | float] | None = set() if collects_classes else None
        self.dtypes: set[pa.DataType] = set()
        self.sample_chunks: list[Array] = []  # float64[n_sampled_rows, n_targets]; none for a text target
        self.weight_ranges: list[_BatchWeightRange] = []

    def add_batch(self, batch: Batch, sampled_rows: Array) -> None:
        """Add a batch. Rows with zero weight contribute their classes, but are excluded from the sample."""
        first_target = batch.targets[0]
        is_multi_output = len(batch.targets) > 1
        self.dtypes.update(target.type for target in batch.targets)
        if any(map(is_text, self.dtypes)) and (is_multi_output or not is_text(first_target.type)):
            raise DataError("multi-output classification is not supported; several targets must all be numbers")
        if is_multi_output or _has_fractional_values(first_target):
            self.classes = None
        if self.classes is not None:
            self.classes.update(first_target.unique()[: MAX_CLASSES + 1].to_pylist())
            if len(self.classes) > MAX_CLASSES:
                self.classes = None
        if batch.weights is not None:
            sampled_rows = sampled_rows[batch.weights[sampled_rows] > 0]
            is_integer = not (batch.weights % 1).any()
            self.weight_ranges.append(_BatchWeightRange(batch.weights.min(), batch.weights.max(), is_integer))
        if not is_text(first_target.type):
            self.sample_chunks.append(_stack_targets([target.take(sampled_rows) for target in batch.targets]))


def build_target_schema(names: tuple[str, ...] | None, profilers: Sequence[TargetProfiler]) -> TargetSchema:
    """Merge the profilers of all row ranges. A target of integers can get both classes and a center."""
    dtypes = {dtype for profiler in profilers for dtype in profiler.dtypes}
    has_text = any(map(is_text, dtypes))
    if has_text and len(dtypes) > 1:
        raise DataError(f"{describe_target(names)} mixes text and numbers; expected one type in all rows")
    labels = set().union(*(profiler.classes or () for profiler in profilers))
    classes = None
    if len(labels) <= MAX_CLASSES and all(profiler.classes is not None for profiler in profilers):
        class_dtype = np.result_type(*(dtype.to_pandas_dtype() for dtype in dtypes))
        classes = np.array(sorted(labels), class_dtype)
    if has_text:
        return TargetSchema(names, classes, None)
    sample = np.sort(np.concatenate([chunk for profiler in profilers for chunk in profiler.sample_chunks]), axis=0)
    centers = sample[len(sample) // 2] if len(sample) else np.zeros(sample.shape[1])
    return TargetSchema(names, classes, tuple((centers + 0.0).tolist()))  # adding 0.0 turns -0.0 into 0.0


def build_weight_summary(name: str | None, profilers: Sequence[TargetProfiler]) -> WeightSummary | None:
    """Merge the weight ranges of all row ranges, or return None if the table has no weights."""
    if not profilers[0].weight_ranges:
        return None
    weight_ranges = [weight_range for profiler in profilers for weight_range in profiler.weight_ranges]
    min_weights, max_weights, integer_flags = zip(*weight_ranges, strict=True)
    return WeightSummary(name, float(min(min_weights)), float(max(max_weights)), all(integer_flags))


class TargetSums:
    """Encode targets for a binned table, and accumulate the totals that complete its schema.

    All sums are integers, so they do not depend on the order in which row ranges are merged.
    """

    def __init__(self, schema: Schema) -> None:
        target = schema.target
        self._target = target
        self._weight_shift = 0  # a weight is summed as ceil(weight * 2**shift)
        if schema.weights is not None:
            _, max_weight_exponent = math.frexp(schema.weights.max_weight)
            self._weight_shift = _WEIGHT_BITS - max_weight_exponent
        # For each target, a histogram of the base-2 exponents of its nonzero deviations.
        self._exponent_counts = np.zeros((target.n_targets, _N_EXPONENTS), np.int64)
        # Python integers, which cannot overflow. A target without classes has one total.
        self._class_weights = np.zeros(1 if target.classes is None else len(target.classes), object)

    def encode_targets(self, batch: Batch) -> Array:
        """Add a batch to the sums, and return its `Block.target`: class indices if there are classes, else values."""
        encoded_targets = None
        class_indices = np.zeros(batch.n_rows, np.uint16)
        if self._target.centers is not None:
            encoded_targets = self._encode_values(batch, self._target.centers)
            self._count_exponents(encoded_targets - self._target.centers)
        if self._target.classes is not None:
            class_indices = self._encode_classes(batch.targets[0])
            encoded_targets = class_indices
        weights = None if batch.weights is None else np.ceil(np.ldexp(batch.weights, self._weight_shift))
        class_weights = np.bincount(class_indices, weights, len(self._class_weights))
        self._class_weights += class_weights.astype(np.int64).astype(object)
        assert encoded_targets is not None
        return encoded_targets

    def _encode_values(self, batch: Batch, centers: tuple[float, ...]) -> Array:
        """Return float64[n_rows, n_targets]. Rows with zero weight get the centers, so they do not affect the scale."""
        values = _stack_targets(batch.targets)
        if batch.weights is not None:
            values = np.where(batch.weights[:, None] > 0, values, centers)
        max_magnitude = np.abs(values).max()
        if max_magnitude > _MAX_TARGET_MAGNITUDE:
            raise DataError(
                f"{describe_target(self._target.names)} has a value of magnitude {max_magnitude:g}, "
                f"which is beyond {_MAX_TARGET_MAGNITUDE:g}, the supported maximum"
            )
        return values

    def _count_exponents(self, centered_values: Array) -> None:
        for counts, deviations in zip(self._exponent_counts, centered_values.T, strict=True):
            _, exponents = np.frexp(deviations[deviations != 0])
            counts += np.bincount(exponents - _MIN_EXPONENT, minlength=_N_EXPONENTS)

    def _encode_classes(self, labels: pa.Array) -> Array:
        classes = pa.array(self._target.classes)
        class_indices = pc.index_in(labels.cast(classes.type, safe=False), classes)
        if class_indices.null_count:
            unknown_label = labels.filter(class_indices.is_null())[0].as_py()
            raise DataError(
                f"{describe_target(self._target.names)} holds a class that it did not hold before: {unknown_label!r}"
            )
        return class_indices.to_numpy().astype(np.uint16)

    def merge(self, other: "TargetSums") -> "TargetSums":
        """Add the sums of `other` to this object, and return it."""
        # Not `+=`, because arrays that arrived over the network can be read-only.
        self._exponent_counts = self._exponent_counts + other._exponent_counts
        self._class_weights = self._class_weights + other._class_weights
        return self

    def complete_schema(self, schema: Schema) -> Schema:
        """Return `schema` with the deviation bound, the class weights and the total weight."""
        deviation_bits = self._compute_deviation_bits()
        has_integer_weights = schema.weights is None or schema.weights.is_integer
        resolved_bits = _RESOLVED_BITS if has_integer_weights else _WEIGHTED_RESOLVED_BITS
        target = replace(
            schema.target,
            deviation_bits=deviation_bits,
            exceeds_dynamic_range=self._exceeds_dynamic_range(deviation_bits, resolved_bits),
            class_weights=tuple(math.ldexp(weight, -self._weight_shift) for weight in self._class_weights),
        )
        weights = schema.weights
        if weights is not None:
            weights = replace(weights, total_weight=math.ldexp(self._class_weights.sum(), -self._weight_shift))
        return replace(schema, target=target, weights=weights)

    def _compute_deviation_bits(self) -> int:
        """Return an exponent such that each target's deviations sum to at most 2**exponent."""
        # Each deviation is rounded up to a power of two, and summed in units of 2**_MIN_EXPONENT.
        max_sum = max(
            sum(int(counts[index]) << int(index) for index in np.flatnonzero(counts))
            for counts in self._exponent_counts
        )
        return max_sum.bit_length() + _MIN_EXPONENT if max_sum else 0

    def _exceeds_dynamic_range(self, deviation_bits: int, resolved_bits: int) -> bool:
        """Return whether outliers make fixed point too coarse for any target.

        That is the case if over half of its deviations are too small to resolve, and none lies in the next
        `_OUTLIER_SEPARATION_BITS` powers of two above that limit.
        """
        bits_below_total = deviation_bits - (np.arange(_N_EXPONENTS) + _MIN_EXPONENT)
        is_unresolved = bits_below_total > resolved_bits
        is_barely_resolved = ~is_unresolved & (bits_below_total > resolved_bits - _OUTLIER_SEPARATION_BITS)
        return any(
            2 * counts[is_unresolved].sum() > counts.sum() and not counts[is_barely_resolved].any()
            for counts in self._exponent_counts
        )
