"""Convert sample weights and class weights to each row's integer *sample count* in a tree.

A row's *weight* is its sample weight times its class's factor from `class_weight`. Its *sampling rate* is that weight
times a scale. With a bootstrap, the rate is the mean of the row's Poisson count, so a weight scales how often the row
is drawn, as in scikit-learn. Without one, the rate is the count itself: the weight in fixed point.
"""

import math
from collections.abc import Container, Mapping

import numpy as np

from daskforest.core.dtypes import COUNT_BITS, Array
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.schema import Schema, WeightSummary
from daskforest.kernels.common.bootstrap import create_bootstrap_sampler, draw_sample_counts
from daskforest.model.tree_params import TreeParams
from daskforest.store.blocks import Block

# The bits of the largest count without a bootstrap. Regression leaves the other bits of a sum to the targets.
_CLASSIFICATION_COUNT_BITS = COUNT_BITS - 1
_REGRESSION_COUNT_BITS = 20

# No Poisson count exceeds `_POISSON_BOUND_FACTOR * rate + _POISSON_BOUND_OFFSET`.
_POISSON_BOUND_FACTOR = 1.5
_POISSON_BOUND_OFFSET = 64
_MAX_MASKED_SAMPLER_RATE = 2

_MAX_LITERAL_MEAN_WEIGHT = 4.0

# The largest weight is rejected if it exceeds both limits: relative to the sum of the others, and to their mean.
_MAX_WEIGHT_TO_SUM_RATIO = 100
_MAX_WEIGHT_TO_MEAN_RATIO = 2**_REGRESSION_COUNT_BITS

_MAX_ALWAYS_IN_BAG_FRACTION = 0.05  # of the total weight, for unbiased out-of-bag estimates


class SampleWeighting:
    """The distribution of the sample counts for one table and one set of parameters."""

    n_draws: int | None  # the expected sum of a bootstrap sample's counts, or None without a bootstrap
    is_uniform: bool  # all rows have the same weight, so no sampling rates are needed
    max_sample_count: int
    weight_bits: int  # without a bootstrap, a count is the weight times `2**weight_bits`
    row_weight: float  # the sum of counts that is equivalent to one independent observation

    def __init__(self, schema: Schema, n_rows: int, params: TreeParams) -> None:
        weights = schema.weights
        self._class_factors = _compute_class_factors(schema, params)
        min_weight = (weights.min_weight if weights else 1.0) * self._class_factors.min()
        self._max_weight = (weights.max_weight if weights else 1.0) * self._class_factors.max()
        total_weight = weights.total_weight if weights else n_rows
        if params.class_weight is not None:
            total_weight = math.fsum(self.compute_class_weight_sums(schema))
        if not total_weight:
            raise DataError("every row's weight is zero once class_weight is applied")
        if weights:
            _check_dynamic_range(weights, n_rows)

        n_unmasked_rows = None  # set if every sample weight is 0 or 1
        if weights is not None and weights.is_integer and weights.max_weight == 1:
            n_unmasked_rows = round(weights.total_weight)
        has_integer_weights = (weights is None or weights.is_integer) and not (self._class_factors % 1).any()
        mean_weight = total_weight / n_rows
        self._reference_weight = compute_reference_weight(mean_weight, has_integer_weights)

        self.n_draws = params.compute_bootstrap_size(n_rows, n_unmasked_rows)
        self.sampler = create_bootstrap_sampler(self.n_draws, n_rows)
        self.is_uniform = min_weight == self._max_weight
        self.max_sample_count = len(self.sampler.cdf_thresholds) - 1
        self.weight_bits = 0
        # A row that is drawn twice is still one observation. For a Poisson count, E[count**2] / E[count] is 1 + rate.
        self.row_weight = 1.0 + (self.n_draws or 0) / n_rows
        if self.is_uniform:
            return
        if self.n_draws is None:
            self._configure_fixed_point(mean_weight, has_integer_weights, params.is_regression)
        else:
            is_mask = n_unmasked_rows is not None and params.class_weight is None
            self._configure_weighted_bootstrap(self.n_draws, total_weight, is_mask)

    def _configure_weighted_bootstrap(self, n_draws: int, total_weight: float, is_mask: bool) -> None:
        self._rate_per_weight = n_draws / total_weight
        rate_bound = _POISSON_BOUND_FACTOR * self._max_weight * self._rate_per_weight
        self.max_sample_count = math.ceil(rate_bound) + _POISSON_BOUND_OFFSET
        if self.max_sample_count >= 2**COUNT_BITS:
            max_rate = self._max_weight * self._rate_per_weight
            raise ParameterError(
                f"with these weights, a bootstrap sample would draw one row {max_rate:,.0f} times; "
                "cap the largest sample_weight, or lower max_samples"
            )
        if is_mask and self._rate_per_weight <= _MAX_MASKED_SAMPLER_RATE:
            # All nonzero rates are equal, so a lookup table gives the same counts faster.
            self.sampler = create_bootstrap_sampler(n_draws, round(total_weight), is_masked=True)

    def _configure_fixed_point(self, mean_weight: float, has_integer_weights: bool, is_regression: bool) -> None:
        count_bits = _REGRESSION_COUNT_BITS if is_regression else _CLASSIFICATION_COUNT_BITS
        if has_integer_weights and self._max_weight <= 2**count_bits:
            self.row_weight = self._reference_weight
        else:
            _, max_weight_exponent = math.frexp(self._max_weight)
            self.weight_bits = count_bits - max_weight_exponent
            self.row_weight = math.ldexp(mean_weight, self.weight_bits)
        self._rate_per_weight = math.ldexp(1, self.weight_bits)
        self.max_sample_count = math.ceil(self._max_weight * self._rate_per_weight)

    @property
    def weight_per_count(self) -> float:
        """Without a bootstrap, the weight that a count of 1 represents, relative to `compute_reference_weight`."""
        weight = self._max_weight if self.is_uniform else 1 / self._rate_per_weight
        return weight / self._reference_weight

    def compute_class_weight_sums(self, schema: Schema) -> Array:
        """Return the total weight of each class, including its factor from `class_weight`."""
        return self._class_factors * schema.target.class_weights

    def compute_sampling_rates(self, block: Block) -> Array:
        """Return float64[n_rows], or an empty array if `is_uniform`."""
        if self.is_uniform:
            return np.empty(0)
        sample_weights = block.weights if len(block.weights) else 1.0
        class_factors = self._class_factors[block.target] if len(self._class_factors) > 1 else self._class_factors[0]
        rates = sample_weights * class_factors * self._rate_per_weight
        if self.n_draws is not None:
            return rates
        return np.maximum(np.rint(rates), rates > 0)  # a positive weight is never rounded to 0

    def draw_sample_counts(self, bootstrap_key: int, row_indices: Array, rates: Array) -> Array:
        """Return the int64 sample counts of the table's rows with these indices and sampling rates."""
        sample_counts = np.empty(len(row_indices), np.int64)
        draw_sample_counts(self.sampler, bootstrap_key, row_indices, rates, sample_counts)
        return sample_counts


def compute_reference_weight(mean_weight: float, has_integer_weights: bool) -> float:
    """Return the weight that counts as one row in a penalty or a prior.

    Weights with a mean near 1 are taken literally, so a weight of 2 acts as a repeated row. At any other scale, the
    mean counts as one row. Integer weights have no lower limit, because their mean is below 1 only if some are 0.
    """
    is_too_large = mean_weight > _MAX_LITERAL_MEAN_WEIGHT
    is_too_small = mean_weight < 1 / _MAX_LITERAL_MEAN_WEIGHT and not has_integer_weights
    return mean_weight if is_too_large or is_too_small else 1.0


def sum_always_in_bag_rates(rates: Array, max_rate: float) -> Array:
    """Return the sum of the `rates` above `max_rate`, whose rows are almost never out of bag, and the sum of all."""
    return np.array([rates[rates > max_rate].sum(), rates.sum()])


def is_out_of_bag_biased(rate_sums: Array) -> bool:
    """Return whether the out-of-bag rows do not represent the table, given its `sum_always_in_bag_rates`."""
    always_in_bag_sum, total_sum = rate_sums
    return bool(always_in_bag_sum > _MAX_ALWAYS_IN_BAG_FRACTION * total_sum)


def _check_dynamic_range(weights: WeightSummary, n_rows: int) -> None:
    """Reject a weight so large that all other rows would be rounded to the same count, or would never be drawn."""
    # The subtraction can lose the other weights to rounding, so the second term is a lower bound.
    other_weight_sum = max(weights.total_weight - weights.max_weight, weights.min_weight * (n_rows - 1))
    weight_limit = other_weight_sum * max(_MAX_WEIGHT_TO_SUM_RATIO, _MAX_WEIGHT_TO_MEAN_RATIO / n_rows)
    if weights.min_weight > 0 and 0 < weight_limit < weights.max_weight:
        name = f"the weight column {weights.name!r}" if weights.name else "sample_weight"
        raise DataError(
            f"{name} is {weights.max_weight:g} in one row, while all other rows sum to about {other_weight_sum:.2g} "
            "and would have no effect; cap the largest weight"
        )


def _compute_class_factors(schema: Schema, params: TreeParams) -> Array:
    """Return the float64 factor that `class_weight` gives each class, or a single 1 if it does not apply."""
    class_weight = params.class_weight
    classes = schema.target.classes
    if class_weight is None or classes is None:
        return np.ones(1)
    if not isinstance(class_weight, Mapping):  # balanced: all classes that occur get the same total weight
        weight_sums = np.array(schema.target.class_weights)
        mean_weight_sum = math.fsum(weight_sums) / np.count_nonzero(weight_sums)
        return np.divide(mean_weight_sum, weight_sums, out=np.zeros_like(weight_sums), where=weight_sums > 0)
    keys = [_find_class_key(label, class_weight) for label in classes.tolist()]
    unknown_keys = set(class_weight) - set(keys)
    if unknown_keys and None in keys:  # as in scikit-learn, extra keys are allowed if every class has a key
        raise ParameterError(f"class_weight names {unknown_keys.pop()!r}, which is not one of the classes")
    return np.array([class_weight.get(key, 1.0) for key in keys], np.float64)


def _find_class_key(label: object, keys: Container[object]) -> object | None:
    """Return the key for a class: its label or, because the command line has only text keys, the label as text."""
    spellings = (label, str(label), str(label).lower().removesuffix(".0"))
    return next((spelling for spelling in spellings if spelling in keys), None)
