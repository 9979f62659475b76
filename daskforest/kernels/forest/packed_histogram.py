"""Build two-class histograms with one int64 for each bin, which halves the work and the cache use of a large node.

A *packed* bin holds the weight of class 0 in its low 32 bits, and that of class 1 in its high 32 bits. The result is
unpacked into the layout that `histogram` describes.
"""

import numpy as np

from daskforest.core.dtypes import SQUARED_ERROR, Array, DenseView, SplitConfig
from daskforest.core.jit import inlined, noinline, unsigned
from daskforest.kernels.common.bootstrap import get_sample_count, get_sample_label, get_sample_row
from daskforest.kernels.common.node import NodeSummary
from daskforest.kernels.common.partitioning import get_bin_index
from daskforest.kernels.forest.histogram import FEATURE_GROUP_SIZE, HistogramBuffers, to_feature_tuple

_BINS_PER_FEATURE = 256
_CLASS_BITS = 32
_CLASS_MASK = (1 << _CLASS_BITS) - 1
_WEIGHT_LIMIT = 2**31  # from this node weight on, the high half could reach the sign bit
_MIN_ROWS = 400  # with fewer rows, unpacking costs more than packing saves


def allocate_packed_histograms() -> Array:
    """Return the zeroed scratch array of `build_packed_histograms`."""
    return np.zeros(FEATURE_GROUP_SIZE * _BINS_PER_FEATURE, np.int64)


@inlined
def can_pack_histograms(node: NodeSummary, config: SplitConfig) -> bool:
    """Return whether packed histograms are both valid and faster for this node."""
    has_two_classes = config.n_statistics == 2 and config.criterion != SQUARED_ERROR
    return (
        has_two_classes
        and config.max_n_bins <= _BINS_PER_FEATURE
        and node.n_rows >= _MIN_ROWS
        and node.weight < _WEIGHT_LIMIT
    )


@noinline
def build_packed_histograms(
    samples: Array, view: DenseView, group: Array, packed: Array, out: HistogramBuffers
) -> None:
    """Overwrite the first slots of `out.statistics` with the histograms of up to FEATURE_GROUP_SIZE features.

    `packed` is all zero before and after.
    """
    features = to_feature_tuple(group)
    n_features = len(group)
    # The loop is compiled for three group sizes. The histogram of a feature that only pads the group is discarded.
    if n_features == FEATURE_GROUP_SIZE:
        _accumulate_packed(samples, view, features, FEATURE_GROUP_SIZE, packed)
    elif n_features > 2:
        _accumulate_packed(samples, view, features, 4, packed)
    else:
        _accumulate_packed(samples, view, features, 2, packed)
    for slot in range(n_features):
        packed_bins = packed[slot * _BINS_PER_FEATURE :]
        statistics = out.statistics[slot]
        for bin_index in range(len(statistics) // 2):
            weights = packed_bins[bin_index]
            statistics[2 * bin_index] = weights & _CLASS_MASK
            statistics[2 * bin_index + 1] = weights >> _CLASS_BITS
    for i in range(len(packed)):
        packed[i] = 0


@inlined
def _accumulate_packed(
    samples: Array, view: DenseView, features: tuple[int, ...], n_features: int, packed: Array
) -> None:
    for i in range(len(samples)):
        sample = samples[i]
        row = get_sample_row(sample)
        increment = get_sample_count(sample) << ((get_sample_label(sample) & 1) * _CLASS_BITS)
        for slot in range(n_features):
            packed[unsigned(slot * _BINS_PER_FEATURE + get_bin_index(view, row, features[slot]))] += increment
