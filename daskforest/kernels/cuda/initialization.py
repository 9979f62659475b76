"""Kernels that prepare the inputs of tree growth: the padded rows and each tree's bootstrap sample."""

from numba import cuda, types

from daskforest.core.dtypes import Array
from daskforest.core.jit import signed, unsigned
from daskforest.kernels.common.bootstrap import BootstrapSampler, draw_sample_count, pack_sample
from daskforest.kernels.cuda.compilation import device_kernel

BOOTSTRAP_SHARED_BYTES = 4  # `draw_bootstrap_samples` keeps one int32 counter in shared memory


@device_kernel
def copy_strided_rows(
    source: Array, source_stride: int, n_rows: int, n_features: int, destination: Array, destination_stride: int
) -> None:
    """Copy the first `n_features` elements of each row between flat row-major arrays. Strides are in elements."""
    for index in range(cuda.grid(1), n_rows * n_features, cuda.gridsize(1)):
        row, feature = divmod(index, n_features)
        destination[row * destination_stride + feature] = source[row * source_stride + feature]


@device_kernel
def draw_bootstrap_samples(
    sampler: BootstrapSampler,
    bootstrap_keys: Array,
    labels: Array,
    sampling_rates: Array,
    packed_samples: Array,
    sizes_and_weights: Array,
) -> None:
    """Draw each tree's bootstrap sample. Launch it with one block per tree and BOOTSTRAP_SHARED_BYTES.

    Tree i's in-bag rows are written to `packed_samples` from index `i * n_rows`, in arbitrary order.
    `sizes_and_weights` is int64[n_trees, 2], and receives their number and the sum of their sample counts.
    """
    n_in_bag = cuda.shared.array(0, types.int32)
    tree_index = signed(cuda.blockIdx.x)
    thread_weight = 0
    if cuda.threadIdx.x == 0:
        n_in_bag[0] = 0
        sizes_and_weights[tree_index, 1] = 0
    cuda.syncthreads()
    for row in range(cuda.threadIdx.x, len(labels), cuda.blockDim.x):
        sample_count = draw_sample_count(sampler, bootstrap_keys[tree_index], 0, sampling_rates, row)
        if sample_count > 0:
            sample_index = tree_index * len(labels) + signed(cuda.atomic.add(n_in_bag, 0, 1))
            packed_samples[unsigned(sample_index)] = pack_sample(sample_count, labels[row], row)
            thread_weight += sample_count
    cuda.atomic.add(sizes_and_weights, (tree_index, 1), thread_weight)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        sizes_and_weights[tree_index, 0] = n_in_bag[0]
