"""Compile recorded kernel launches with the real CUDA compiler, which does not need a GPU.

Usage: python compile_to_ptx.py LAUNCHES_FILE

The file is a pickled `{(module_name, kernel_name): arguments}`. Each kernel's PTX is written to the same directory.
"""

import importlib
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
from numba import cuda
from numba.cuda import dispatcher

from daskforest.kernels.cuda.numba_cuda_internals import compile_without_fma

COMPUTE_CAPABILITY = (8, 0)

launches_path = Path(sys.argv[1])
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
for (module_name, kernel_name), arguments in pickle.loads(launches_path.read_bytes()).items():
    kernel = getattr(importlib.import_module(module_name), kernel_name)
    signature = tuple(map(numba.typeof, arguments))
    ptx, _ = compile_without_fma(cuda.compile_ptx, kernel.py_func, signature, cc=COMPUTE_CAPABILITY)
    launches_path.with_name(f"{kernel_name}.ptx").write_text(ptx)
