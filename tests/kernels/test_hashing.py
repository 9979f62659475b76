"""Key derivation, and the random permutation of a node's features."""

import numpy as np
import pytest
from scipy import stats

from daskforest.kernels.common.hashing import PERMUTATION_BATCH_SIZE, derive_key
from daskforest.kernels.forest.level_pass import draw_candidate_features
from tests.reference import forest as reference


def draw_permutation(key, n_features):
    is_constant = np.zeros(n_features, bool)
    scratch = np.empty(PERMUTATION_BATCH_SIZE, np.uint32)
    features = np.empty(n_features, np.uint32)
    n_drawn, _ = draw_candidate_features(key, n_features, 0, is_constant, scratch, features)
    return features[:n_drawn].tolist()


def test_keys_are_splitmix64():
    assert derive_key(0, 0) % 2**64 == 0xE220A8397B1DCDAF  # the generator's first output for seed 0


@pytest.mark.parametrize("n_features", [1, 2, 16, 17, 54, 1000])
def test_the_feature_permutation_matches_the_reference_implementation(n_features):
    for key in (-(2**63), -1, 0, 12345):
        permutation = draw_permutation(key, n_features)
        assert permutation == reference.compute_feature_permutation(key, n_features)
        assert sorted(permutation) == list(range(n_features))


@pytest.mark.parametrize("n_features", [3, 9, 20, 37])
def test_features_and_pairs_of_features_are_drawn_uniformly(n_features):
    n_candidates = int(n_features**0.5)
    candidates = np.array([draw_permutation(derive_key(1, node), n_features)[:n_candidates] for node in range(20_000)])
    assert stats.chisquare(np.bincount(candidates.ravel())).pvalue > 1e-3
    co_occurrences = np.zeros((n_features, n_features))
    np.add.at(co_occurrences, (candidates[:, :, None], candidates[:, None, :]), 1)
    pair_counts = co_occurrences[~np.eye(n_features, dtype=bool)]
    assert pair_counts.max() <= 1.4 * pair_counts.min()
