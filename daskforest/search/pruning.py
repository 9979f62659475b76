"""The sizes at which groups are scored, and the rules by which they are pruned. No function here reads data.

The difference between two scores has two sources of error. The *row variance* is due to the choice of validation rows,
and is estimated by the jackknife. The *tree variance* is due to the randomness of the trees, and is estimated from the
half ensembles.

`search.grid` defines candidates, groups, families and cohorts.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.metrics.folds import N_FOLDS, ValidationScore
from daskforest.search.grid import CandidateGroup, group_by_key, split_into_families

REASON_TRAILS_BEST = "trails the best"
REASON_NO_GAIN_FROM_DEPTH = "more depth does not help"
REASON_NO_GAIN_FROM_TREES = "more trees do not help"

# The trees that predict a row, and likewise the rotations. With fewer, half ensembles cannot estimate the variance.
MIN_TREES_FOR_PRUNING = 8
TREES_PER_OOB_PREDICTION = 3  # a row is out of bag for about one tree in three

_SIGNIFICANCE_LEVEL = 0.05  # the probability, in one round, that noise alone makes a given group trail some other
_MIN_SIZE_RATIO = 1.4  # an extra round is worth its cost only if it is this far from the sizes of the grid


def plan_rounds(sizes: Collection[int], first_pruning_size: int | None) -> list[int]:
    """Return the sizes at which to score: `sizes`, and between them a doubling series from `first_pruning_size`."""
    rounds = []
    extra_size = first_pruning_size or math.inf
    for size in sorted(sizes):
        while extra_size * _MIN_SIZE_RATIO <= size:
            rounds.append(int(extra_size))
            extra_size *= 2
        rounds.append(size)
        if size * _MIN_SIZE_RATIO > extra_size:
            extra_size = max(extra_size, 2 * size)
    return rounds


class _ScoreProjection(NamedTuple):
    """A group's scores. The first three fields are [1 + N_FOLDS]: on all rows, and then without each fold."""

    current: Array
    projected: Array  # at the group's largest size
    gain: Array  # from the trees that are not grown yet; noise can make it negative
    half_deviations: Array  # for each way of halving the ensemble, half the difference between the halves' scores


def _project_score(score: ValidationScore, n_trees: int, max_trees: int) -> _ScoreProjection:
    """The error that averaging removes is proportional to 1 / n_trees, so the remainder is the last doubling's gain."""
    current = score.jackknife_scores[0]
    half_scores = score.jackknife_scores[1:]
    gain = (current - half_scores.mean(axis=0)) * (1 - n_trees / max_trees)
    projected = current + gain * (gain[0] > 0)  # multiplying keeps an undefined gain NaN
    return _ScoreProjection(current, projected, gain, (half_scores[::2, 0] - half_scores[1::2, 0]) / 2)


def _estimate_row_variance(jackknife_values: Array) -> float:
    return float(jackknife_values[1:].var() * (N_FOLDS - 1))


def _estimate_tree_variance(first: _ScoreProjection, second: _ScoreProjection) -> float:
    """Return the tree variance of the difference between two groups' scores."""
    return float(np.square(first.half_deviations - second.half_deviations).mean())


def _iter_differences(
    first: _ScoreProjection, second: _ScoreProjection, tree_variance: float
) -> Iterator[tuple[float, float]]:
    """Yield `first - second` and its variance, for the current scores and then for the projected ones."""
    for difference in (first.current - second.current, first.projected - second.projected):
        yield float(difference[0]), _estimate_row_variance(difference) + tree_variance


def _compute_critical_value(n_comparisons: int) -> float:
    """Return the number of standard errors that is significant in a one-sided test with a Bonferroni correction."""
    return round(NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL / max(n_comparisons, 1)), 2)


def select_pruned(
    scores: Mapping[CandidateGroup, ValidationScore], n_trees: int, tolerance: float
) -> dict[CandidateGroup, str]:
    """Return the groups to prune with their reasons, given `scores` at `n_trees`. A NaN prunes nothing.

    Each depth is tested separately, so a family that trails while it is shallow loses only its shallow groups.
    """
    projections = {
        group: _project_score(score, n_trees, group.max_pending_size or n_trees)
        for group, score in scores.items()
        if not math.isnan(score.score)
    }
    reasons = dict.fromkeys(_find_trailing_groups(projections, tolerance), REASON_TRAILS_BEST)
    remaining_groups = [group for group in projections if group.pending_indices_by_size and group not in reasons]
    for family in split_into_families(remaining_groups):
        shallower_projections: list[_ScoreProjection] = []
        for group in sorted(family, key=lambda group: group.depth_limit):
            projection = projections[group]
            if any(_is_no_better(projection, shallower, tolerance) for shallower in shallower_projections):
                reasons[group] = REASON_NO_GAIN_FROM_DEPTH
                continue
            shallower_projections.append(projection)
            # A group can stop only at a size of the grid, so that one of its candidates has the final score.
            if group.max_scored_size == n_trees and _is_within_tolerance(
                projection.gain[0], _estimate_row_variance(projection.gain), tolerance
            ):
                reasons[group] = REASON_NO_GAIN_FROM_TREES
    return reasons


def _find_trailing_groups(
    projections: Mapping[CandidateGroup, _ScoreProjection], tolerance: float
) -> Iterator[CandidateGroup]:
    """Yield the groups that one of the leaders beats significantly, both currently and as projected."""
    if not projections:
        return
    leaders = [
        max(projections.values(), key=lambda projection: projection.current[0]),
        max(projections.values(), key=lambda projection: projection.projected[0]),
    ]
    critical_value = _compute_critical_value(len(split_into_families(projections)) - 1)

    def is_trailing(projection: _ScoreProjection, leader: _ScoreProjection, tree_variance: float) -> bool:
        return all(
            difference > tolerance and difference > critical_value * math.sqrt(variance)
            for difference, variance in _iter_differences(leader, projection, tree_variance)
        )

    for groups in group_by_key(projections, lambda group: group.depth_limit):
        tree_variances = np.array(
            [[_estimate_tree_variance(projections[group], leader) for leader in leaders] for group in groups]
        )
        # An estimate from three halvings is imprecise, so the median for the same depth is its lower bound.
        tree_variances = np.maximum(tree_variances, np.median(tree_variances, axis=0))
        for group, group_variances in zip(groups, tree_variances, strict=True):
            comparisons = zip(leaders, group_variances, strict=True)
            if any(is_trailing(projections[group], leader, variance) for leader, variance in comparisons):
                yield group


def _is_within_tolerance(difference: float, variance: float, tolerance: float) -> bool:
    """Return whether the upper confidence bound of `difference` is at most `tolerance`."""
    return difference + _compute_critical_value(1) * math.sqrt(variance) <= tolerance


def _is_no_better(projection: _ScoreProjection, reference: _ScoreProjection, tolerance: float) -> bool:
    differences = _iter_differences(projection, reference, _estimate_tree_variance(projection, reference))
    return all(_is_within_tolerance(difference, variance, tolerance) for difference, variance in differences)
