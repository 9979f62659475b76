"""Random numbers, computed as hashes so that no result depends on the order of the work.

A *key* is an int64 that identifies a source of randomness, such as a seed, a tree or a node. A *salt* is an integer
that selects one of the independent values that a key provides.
"""

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.simd import Vector, create_lane_indices, store_vector, where

# The salts of a node's key. Changing one changes every model.
LEFT_CHILD_SALT = 0
RIGHT_CHILD_SALT = 1
FEATURE_ORDER_SALT = 2
FEATURE_OFFSET_SALT = 3
SORT_STATISTIC_SALT = 4
RANDOM_SPLIT_SALT = 5

PERMUTATION_BATCH_SIZE = 16


@inlined
def mix_key(key: int, salt: int) -> int:
    """Return output number `salt` of the SplitMix64 generator that is seeded with `key`."""
    state = unsigned(key) + (unsigned(salt) + unsigned(1)) * unsigned(0x9E3779B97F4A7C15)
    state = (state ^ (state >> unsigned(30))) * unsigned(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> unsigned(27))) * unsigned(0x94D049BB133111EB)
    return signed(state ^ (state >> unsigned(31)))


@inlined
def draw_uniform_bits(key: int, salt: int) -> int:
    """Return a uniform integer in [0, 2**63)."""
    return signed(unsigned(mix_key(key, salt)) >> unsigned(1))


@kernel
def derive_key(key: int, salt: int) -> int:
    """Return a key that is independent of `key`. This is the entry point of `mix_key` for Python code."""
    return mix_key(key, salt)


@kernel
def fill_uniform(key: int, out: Array) -> None:
    """Fill float64 `out` with uniform numbers in [0, 1)."""
    for i in range(len(out)):
        out[i] = (draw_uniform_bits(key, i) >> 10) / 2.0**53


@inlined
def compute_permutation_bits(n_features: int) -> int:
    """Return `n_bits` such that a node's feature permutation covers `range(2**n_bits)`, which includes all features."""
    n_bits = 4
    while 1 << n_bits < n_features:
        n_bits += 1
    return n_bits


@inlined
def draw_feature_permutation(node_key: int, n_features: int, n_bits: int, position: int, out: Array) -> None:
    """Write PERMUTATION_BATCH_SIZE entries of the node's feature permutation, from `position` on, to uint32 `out`.

    The caller skips the entries that are `n_features` or more. The permutation is a Feistel network, so it is
    invertible and any entry can be computed without the earlier ones. On few bits such a network is slightly biased,
    so a random cyclic shift of the features follows it.
    """
    n_low_bits = n_bits // 2
    n_high_bits = n_bits - n_low_bits
    first_key = mix_key(node_key, FEATURE_ORDER_SALT)
    second_key = mix_key(~node_key, FEATURE_ORDER_SALT)
    entries = create_lane_indices(np.uint32, PERMUTATION_BATCH_SIZE) + position
    high = entries >> n_low_bits
    low = entries & ((1 << n_low_bits) - 1)
    high = high ^ _hash_feistel_half(low, first_key, n_high_bits)
    low = low ^ _hash_feistel_half(high, first_key >> 32, n_low_bits)
    high = high ^ _hash_feistel_half(low, second_key, n_high_bits)
    low = low ^ _hash_feistel_half(high, second_key >> 32, n_low_bits)
    entries = high << n_low_bits | low
    shifted = entries + _draw_feature_offset(node_key, n_features)
    is_feature = entries < n_features
    features = where(shifted < n_features, shifted, shifted - n_features)
    store_vector(out, 0, where(is_feature, features, entries))


@inlined
def invert_feature_permutation(node_key: int, n_features: int, n_bits: int, features: Vector) -> Vector:
    """Return the positions at which `draw_feature_permutation` yields the uint32 `features`."""
    n_low_bits = n_bits // 2
    n_high_bits = n_bits - n_low_bits
    first_key = mix_key(node_key, FEATURE_ORDER_SALT)
    second_key = mix_key(~node_key, FEATURE_ORDER_SALT)
    offset = _draw_feature_offset(node_key, n_features)
    entries = where(features < offset, features + n_features, features) - offset
    high = entries >> n_low_bits
    low = entries & ((1 << n_low_bits) - 1)
    low = low ^ _hash_feistel_half(high, second_key >> 32, n_low_bits)
    high = high ^ _hash_feistel_half(low, second_key, n_high_bits)
    low = low ^ _hash_feistel_half(high, first_key >> 32, n_low_bits)
    high = high ^ _hash_feistel_half(low, first_key, n_high_bits)
    return high << n_low_bits | low


@inlined
def _draw_feature_offset(node_key: int, n_features: int) -> int:
    """Return the size of the cyclic shift, in [0, n_features)."""
    return ((draw_uniform_bits(node_key, FEATURE_OFFSET_SALT) >> 32) * n_features) >> 31


@inlined
def _hash_feistel_half(half: Vector, key: int, n_bits: int) -> Vector:
    """Hash each uint32 lane of `half` to `n_bits` bits. This is the network's round function."""
    state = (half + key) * 0x9E3779B1
    return ((state ^ (state >> 15)) * 0x85EBCA6B) >> (32 - n_bits)
