"""Warp-level primitives.

A *warp* is a group of 32 threads that can exchange register values, and a *lane* is one thread of a warp. All lanes
must make each call to these functions together.

The simulator has no warps, so there each thread is a warp with one lane.
"""

import numpy as np
from numba import cuda

from daskforest.core.jit import inlined, signed
from daskforest.kernels.cuda.compilation import IS_SIMULATED

WARP_SIZE = 1 if IS_SIMULATED else 32
_LOG2_WARP_SIZE = WARP_SIZE.bit_length() - 1
_ALL_LANES_MASK = 0xFFFF_FFFF


@inlined
def get_lane_index() -> int:
    """Return the calling thread's index in its warp, as int64."""
    return signed(0) if IS_SIMULATED else signed(cuda.laneid)


@inlined
def synchronize_warp() -> None:
    """Wait for all lanes, and make each lane's memory writes visible to the others."""
    if not IS_SIMULATED:
        cuda.syncwarp(_ALL_LANES_MASK)


@inlined
def shuffle_from_lane(value: int, source_lane: int) -> int:
    """Return the `value` that `source_lane` passed."""
    return value if IS_SIMULATED else cuda.shfl_sync(_ALL_LANES_MASK, value, np.int32(source_lane))


@inlined
def compute_warp_prefix_sum(value: int) -> int:
    """Return the sum of `value` over this lane and all lower lanes."""
    for iteration in range(_LOG2_WARP_SIZE):
        lower_lane_sum = shuffle_from_lane(value, get_lane_index() - (1 << iteration))
        value += lower_lane_sum if get_lane_index() >= (1 << iteration) else 0
    return value


@inlined
def reduce_warp_max(value: int) -> int:
    """Return the maximum of `value` over the warp, in every lane."""
    for iteration in range(_LOG2_WARP_SIZE):
        value = max(value, shuffle_from_lane(value, get_lane_index() ^ (1 << iteration)))
    return value
