"""Slow reference implementations of the forest kernels, written from docs/architecture.md and docs/formats.md.

They import nothing from the package, so its constants are repeated here.
"""

import math
from fractions import Fraction

import numpy as np

MASK_64 = 2**64 - 1
MASK_32 = 2**32 - 1

MISSING_BIN = 0

# A split's rule is `payload << PAYLOAD_SHIFT | flags`. The payload is the highest bin that goes left or, for a
# categorical split, the offset in `category_sets` of the bit set of the bins that go left.
MISSING_RIGHT = 1
CATEGORICAL = 2
PAYLOAD_SHIFT = 2
BITSET_WORD_BITS = 32

LEFT_CHILD_SALT, RIGHT_CHILD_SALT, PERMUTATION_SALT, FEATURE_OFFSET_SALT = range(4)


def mix_key(key, salt):
    """Return output number `salt` of the SplitMix64 generator that `key` seeds."""
    state = (key + (salt + 1) * 0x9E3779B97F4A7C15) & MASK_64
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & MASK_64
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & MASK_64
    return state ^ state >> 31


def draw_poisson_count(key, row, rate):
    """Return how often a bootstrap sample draws `row`, by inverting the Poisson distribution function."""
    uniform = (mix_key(key, row) >> 1) / 2**63
    count = 0
    cumulative_probability = math.exp(-rate)
    while uniform >= cumulative_probability:
        count += 1
        cumulative_probability += math.exp(count * math.log(rate) - rate - math.lgamma(count + 1))
    return count


def compute_feature_permutation(key, n_features):
    """Return a node's feature permutation: a four-round Feistel network, followed by a cyclic shift."""
    n_bits = max(4, (n_features - 1).bit_length())
    half_bits = [n_bits - n_bits // 2, n_bits // 2]  # high half, low half
    hashes = (mix_key(key, PERMUTATION_SALT), mix_key(~key, PERMUTATION_SALT))
    round_keys = [value >> shift for value in hashes for shift in (0, 32)]
    permutation = []
    for position in range(2**n_bits):
        halves = list(divmod(position, 2 ** half_bits[1]))
        for round_index, round_key in enumerate(round_keys):
            updated_half = round_index % 2
            state = (halves[1 - updated_half] + round_key) * 0x9E3779B1 & MASK_32
            state = (state ^ state >> 15) * 0x85EBCA6B & MASK_32
            halves[updated_half] ^= state >> (32 - half_bits[updated_half])
        permutation.append(halves[0] * 2 ** half_bits[1] + halves[1])
    offset = (mix_key(key, FEATURE_OFFSET_SALT) >> 33) * n_features >> 31
    return [(feature + offset) % n_features for feature in permutation if feature < n_features]


def is_routed_left(bin_index, rule, category_sets):
    """Return whether a split's rule sends a bin to the left child."""
    bin_index, rule = int(bin_index), int(rule)
    payload = rule >> PAYLOAD_SHIFT
    if rule & CATEGORICAL:
        word_index, bit = divmod(bin_index, BITSET_WORD_BITS)
        return bool(int(category_sets[payload + word_index]) >> bit & 1)
    if bin_index == MISSING_BIN:
        return not rule & MISSING_RIGHT
    return bin_index <= payload


def to_nested_tuples(tree):
    """Return a tree as (split, left, right) tuples, with each leaf as its index."""

    def build_subtree(split_index, n_splits, first_leaf):
        if n_splits == 0:
            return first_leaf
        split = tree.splits[split_index]
        n_left = int(split["n_left"])
        left = build_subtree(split_index + 1, n_left, first_leaf)
        right = build_subtree(split_index + 1 + n_left, n_splits - 1 - n_left, first_leaf + n_left + 1)
        return split, left, right

    return build_subtree(0, len(tree.splits), 0)


def get_leaf_statistics(tree, leaf_index, n_classes):
    """Return a leaf's weight for each class or, if `n_classes` is 0, its weight and target sum."""
    weight, content = tree.leaves[leaf_index].tolist()
    if not n_classes:
        return [weight, content]
    class_weights = [0] * n_classes
    entries = iter([(content, weight)] if content >= 0 else tree.mixtures[~content:].tolist())
    while sum(class_weights) < weight:
        label, class_weight = next(entries)
        class_weights[label] = class_weight
    return class_weights


def predict(tree, X_binned, n_classes):
    """Return each row's class probabilities or, if `n_classes` is 0, one column of fixed-point target means."""
    root = to_nested_tuples(tree)
    predictions = []
    for row in X_binned:
        node = root
        while isinstance(node, tuple):
            split, left, right = node
            node = left if is_routed_left(row[split["feature"]], split["rule"], tree.category_sets) else right
        statistics = get_leaf_statistics(tree, node, n_classes)
        if n_classes:
            predictions.append(np.divide(statistics, sum(statistics)))
        else:
            weight, target_sum = statistics
            predictions.append([target_sum / weight])
    return np.array(predictions)


def compute_weighted_impurity(targets, weights, criterion):
    """Return the total weight times the impurity: as an exact fraction, except for entropy."""
    total_weight = int(weights.sum())
    if criterion == "squared_error":
        pairs = list(zip(targets.tolist(), weights.tolist(), strict=True))
        target_sum = sum(weight * target for target, weight in pairs)
        squared_sum = sum(weight * target * target for target, weight in pairs)
        return squared_sum - Fraction(target_sum**2, total_weight)
    class_weights = [int(weight) for weight in np.bincount(targets, weights) if weight]
    if criterion == "gini":
        return total_weight - Fraction(sum(weight * weight for weight in class_weights), total_weight)
    return -sum(weight * math.log2(weight / total_weight) for weight in class_weights)


def compute_impurity_decrease(targets, weights, is_left, criterion):
    """Return the weighted impurity of a node, less that of its two children."""
    children = sum(compute_weighted_impurity(targets[mask], weights[mask], criterion) for mask in (is_left, ~is_left))
    return compute_weighted_impurity(targets, weights, criterion) - children


def iter_threshold_splits(bin_indices):
    """Yield the mask of the left rows for every threshold split, in the order that breaks ties.

    Missing values go left in the first splits, and right in the rest.
    """
    occupied_bins = np.unique(bin_indices)
    for threshold in occupied_bins[:-1]:
        yield bin_indices <= threshold
    if occupied_bins[0] == MISSING_BIN:
        for threshold in occupied_bins[1:-1]:
            yield (bin_indices <= threshold) & (bin_indices != MISSING_BIN)
