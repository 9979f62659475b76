"""Evaluating the oblique splits of a finished tree.

An *oblique split* compares a weighted sum of numeric columns with a threshold. Its result is encoded as the bin index
of an additional feature, so that the ordinary traversal kernels can route rows by it.
"""

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.jit import kernel, unsigned


@kernel
def evaluate_oblique_splits(
    X: Array, term_offsets: Array, columns: Array, weights: Array, thresholds: Array, out: Array
) -> None:
    """Write `out[row, split]`: 1 if the weighted sum is at most the threshold, 2 if above, and MISSING_BIN if NaN.

    The terms of split i are the entries of `columns` and `weights` from `term_offsets[i]` to `term_offsets[i + 1]`.
    """
    for row in range(len(out)):
        for split in range(len(thresholds)):
            weighted_sum = 0.0
            for term in range(term_offsets[split], term_offsets[split + 1]):
                weighted_sum += weights[unsigned(term)] * X[row, unsigned(columns[unsigned(term)])]
            out[row, split] = 1 + (weighted_sum > thresholds[split]) if weighted_sum == weighted_sum else MISSING_BIN
