"""An in-place radix sort of integer keys. Numba's `np.sort` takes seconds to compile, and allocates memory."""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, unsigned

_RADIX_BITS = 8
_MAX_INSERTION_SORT_KEYS = 48


class RadixSortBuffers(NamedTuple):
    """The input, output and scratch space of `sort_keys`."""

    keys: Array  # int64[2, n_keys]: row 0 holds the non-negative keys, and row 1 is scratch space
    counts: Array  # int64: one for each value of a digit


def allocate_sort_buffers(n_keys: int) -> RadixSortBuffers:
    """Return uninitialized buffers for up to `n_keys` keys."""
    return RadixSortBuffers(np.empty((2, n_keys), np.int64), np.empty(1 << _RADIX_BITS, np.int64))


@inlined
def sort_keys(n_keys: int, first_bit: int, stop_bit: int, buffers: RadixSortBuffers) -> None:
    """Sort `buffers.keys[0, :n_keys]` in place.

    The keys must already be sorted by their bits below `first_bit`, and their bits from `stop_bit` on must be 0.
    """
    keys = buffers.keys[0, :n_keys]
    scratch_keys = buffers.keys[1, :n_keys]
    if n_keys <= _MAX_INSERTION_SORT_KEYS:
        for i in range(n_keys):
            key = keys[i]
            position = i
            while position > 0 and keys[unsigned(position - 1)] > key:
                keys[unsigned(position)] = keys[unsigned(position - 1)]
                position = position - 1
            keys[unsigned(position)] = key
        return
    for shift in range(first_bit, stop_bit, 2 * _RADIX_BITS):  # two passes at a time, so that the result is in `keys`
        _sort_by_digit(keys, shift, buffers.counts, scratch_keys)
        _sort_by_digit(scratch_keys, shift + _RADIX_BITS, buffers.counts, keys)


@inlined
def _sort_by_digit(keys: Array, shift: int, counts: Array, out: Array) -> None:
    """Write `keys` to `out`, stably sorted by the digit that starts at bit `shift`."""
    digit_mask = len(counts) - 1
    offset = 0
    for digit in range(len(counts)):
        counts[digit] = 0
    for i in range(len(keys)):
        counts[unsigned((keys[i] >> shift) & digit_mask)] += 1
    for digit in range(len(counts)):  # replaces each count by the digit's offset in `out`
        next_offset = offset + counts[digit]
        counts[digit] = offset
        offset = next_offset
    for i in range(len(keys)):
        digit = unsigned((keys[i] >> shift) & digit_mask)
        out[unsigned(counts[digit])] = keys[i]
        counts[digit] += 1
