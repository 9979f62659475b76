"""Predict with a tree ensemble on a GPU.

The CUDA kernels are imported on first use, because a process without a GPU may only forward these models to workers.
"""

import threading
import weakref
from functools import cached_property

import numpy as np

from daskforest.core.dtypes import Array, Tree, create_row_major_view
from daskforest.core.errors import ResourceError
from daskforest.model.base import Model
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.gpu import find_gpu, reject_unsupported_on_gpu
from daskforest.runtime.memory import format_bytes

_NO_TARGETS = np.empty(0, np.int64)
_gpu_ensembles: weakref.WeakKeyDictionary[TreeEnsemble, "GpuTreeEnsemble"] = weakref.WeakKeyDictionary()
_upload_lock = threading.Lock()  # so that concurrent predictions upload the trees only once


class GpuTreeEnsemble(TreeEnsemble):
    """An ensemble that traverses dense rows on the GPU. The device copy of its trees is not pickled."""

    def __reduce__(self) -> tuple[object, ...]:
        return GpuTreeEnsemble, (self.metadata, self.trees, self.tree_offsets)

    @cached_property
    def _device_arrays(self) -> tuple[Tree, Array]:
        """`trees` and `tree_offsets` in GPU memory."""
        find_gpu()
        from daskforest.kernels.cuda.stream import CudaStream

        stream = CudaStream()
        device_trees = stream.upload_arrays(self.trees)
        device_offsets = stream.upload_arrays(self.tree_offsets)
        stream.synchronize()
        return device_trees, device_offsets

    def _sum_leaf_values(self, X_binned: Array) -> Array:
        shape = (len(X_binned), self.metadata.n_raw_outputs)
        return self._run_kernel("sum_leaf_values", X_binned, shape, np.float64, self.metadata.get_leaf_value_mode(0))

    def apply(self, X_binned: Array) -> Array:
        """Return the same as `TreeEnsemble.apply`."""
        return self._run_kernel("write_leaf_node_indices", X_binned, (len(self), len(X_binned)), np.int64).T

    def _run_kernel(
        self, kernel_name: str, X_binned: Array, shape: tuple[int, int], dtype: type, *arguments: int
    ) -> Array:
        """Launch a kernel of kernels/cuda/predict.py over the rows, and return its output of `shape` and `dtype`."""
        with _upload_lock:
            device_arrays = self._device_arrays
        from daskforest.kernels.cuda import predict
        from daskforest.kernels.cuda.stream import CudaStream

        stream = CudaStream()
        view = stream.upload_arrays(create_row_major_view(X_binned, _NO_TARGETS))
        out = stream.allocate_array(shape, dtype)
        kernel = getattr(predict, kernel_name)
        stream.launch_grid_stride_kernel(kernel, len(X_binned), *device_arrays, view, *arguments, out)
        return stream.download_array(out)


def get_gpu_ensemble(model: Model, budget_bytes: int) -> GpuTreeEnsemble:
    """Return the GPU form of `model`, which is cached so that its trees are uploaded once.

    Raise ParameterError if the GPU does not support the model, and ResourceError if it exceeds `budget_bytes`.
    """
    reject_unsupported_on_gpu(not isinstance(model, TreeEnsemble), "models that are not tree ensembles")
    assert isinstance(model, TreeEnsemble)
    reject_unsupported_on_gpu(model.metadata.params.has_rotations, "rotations")
    reject_unsupported_on_gpu(model.metadata.oblique_splits, "oblique splits")
    is_stored = isinstance(model, StoredTreeEnsemble)
    reject_unsupported_on_gpu(is_stored, "predicting with a model that is larger than the memory limit")
    if model not in _gpu_ensembles and model.__sizeof__() > budget_bytes:
        raise ResourceError(
            f"the model takes {format_bytes(model.__sizeof__())}, but the GPU has {format_bytes(budget_bytes)} "
            "available; use the cpu device"
        )
    return _gpu_ensembles.setdefault(model, GpuTreeEnsemble(model.metadata, model.trees, model.tree_offsets))
