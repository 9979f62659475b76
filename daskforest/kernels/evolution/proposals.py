"""Propose splits for the marked rows of the operators' sample (see `split_sample`).

Each `propose_*` function writes its split to `workspace.candidate_splits[0]` and returns the split's score. With
`use_gini` it minimizes Gini impurity, and otherwise it maximizes the weight of the rows that go to their target side.
"""

from typing import NamedTuple

from daskforest.core.dtypes import CATEGORICAL, MISSING_RIGHT, PAYLOAD_SHIFT, Array
from daskforest.core.jit import inlined, noinline, signed
from daskforest.kernels.common.intrinsics import bits_to_float
from daskforest.kernels.common.simd import float_to_bits
from daskforest.kernels.evolution.genome import (
    FEATURE,
    OBLIQUE,
    RULE,
    THRESHOLD,
    copy_split,
    draw_integer,
    draw_uniform,
)
from daskforest.kernels.evolution.oblique_splits import (
    add_term,
    drop_weak_terms,
    estimate_projection_center_and_scale,
    fit_direction,
    fit_threshold,
    read_terms,
    standardize_value,
    write_terms,
)
from daskforest.kernels.evolution.routing import EvolutionShard
from daskforest.kernels.evolution.split_sample import (
    MARKED_ROWS,
    EvolutionFeatureInfo,
    OperatorWorkspace,
    compute_left_mask,
    draw_row_with_sign,
    draw_split_sample,
    load_marked_rows,
    store_marked_rows,
)
from daskforest.kernels.evolution.univariate_splits import (
    MAX_LOW_CARDINALITY,
    SplitProposalScore,
    create_invalid_score,
    draw_dipole_split,
    fit_univariate_split,
    perturb_univariate_split,
)

# The sizes of split samples.
_BASE_SAMPLE_ROWS = 512
_THRESHOLD_SAMPLE_ROWS = 4096
_UNLIMITED_SAMPLE_ROWS = 2**30
_SAMPLE_ROWS_PER_CATEGORY = 8  # enough for the significance test of a categorical feature

_MAX_CANDIDATE_FEATURES = 12  # that are compared for a new split
_FEATURE_DRAWS_PER_FEATURE, _MAX_FEATURE_DRAWS = 4, 256  # attempts to find a feature that separates a dipole
_MAX_WEAK_TERM_FRACTION = 0.6  # of the largest term; bounds the random cutoff below which terms are dropped
_NEW_SPLIT_PRECISION = 0.1  # see `write_terms`
_MAX_BAND_HALVINGS = 7  # a boundary band extends 2 down to 2**-6 scales to each side of a split
_SCALES_PER_FEATURE_RANGE = 3  # converts a distance in scales to bins

# `propose_refined_split` draws one of 8 variants for an oblique split. Each operation has those below its bound:
# add terms and refit (0 and 1), refit (2 to 4), perturb a coefficient (5 and 6), drop the smallest term (7).
_ADD_TERMS_BOUND, _REFIT_BOUND, _PERTURB_BOUND, _N_REFINEMENT_VARIANTS = 2, 5, 7, 8


class OperatorContext(NamedTuple):
    """The data and parameters of the genetic operators, constant during training."""

    sample: EvolutionShard
    feature_info: EvolutionFeatureInfo
    min_terms: int  # in a split on numeric features: 2 if tree_type is "oblique", and otherwise 1
    max_terms: int
    max_category_bins: int  # the largest bin count of a categorical feature
    max_nodes: int
    max_depth: int
    mutation_rate: float
    crossover_rate: float


@noinline
def _fit_feature_split(
    feature: int, n_rows: int, use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace, out: Array
) -> SplitProposalScore:
    """Write the feature's best split for the current split sample of `n_rows` rows to `out`."""
    return fit_univariate_split(
        feature,
        context.sample.bin_indices,
        context.feature_info,
        workspace.row_indices[:n_rows],
        workspace.signed_weights[:n_rows],
        use_gini,
        workspace.histogram,
        out,
    )


@inlined
def _fit_candidate_threshold(
    n_rows: int, use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace
) -> SplitProposalScore:
    """Fit the threshold of the proposed oblique split to the current split sample of `n_rows` rows."""
    return fit_threshold(
        workspace.candidate_splits[0],
        context.sample.raw_values,
        context.feature_info,
        workspace.row_indices[:n_rows],
        workspace.signed_weights[:n_rows],
        use_gini,
        workspace.projections,
        workspace.histogram,
    )


@noinline
def _build_split_from_direction(
    n_terms: int, n_rows: int, precision: float, use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace
) -> SplitProposalScore:
    """Propose the split for the workspace's terms and direction. A single term gives a univariate split."""
    out = workspace.candidate_splits[0]
    if n_terms < context.min_terms:
        return create_invalid_score()
    if n_terms == 1:
        feature = context.feature_info.numeric_to_feature_index[workspace.term_indices[0]]
        return _fit_feature_split(feature, n_rows, use_gini, context, workspace, out)
    term_indices, direction = workspace.term_indices[:n_terms], workspace.direction[:n_terms]
    if not write_terms(term_indices, direction, context.feature_info, precision, out):
        return create_invalid_score()
    return _fit_candidate_threshold(n_rows, use_gini, context, workspace)


@noinline
def _fit_sparse_direction(n_terms: int, n_rows: int, context: OperatorContext, workspace: OperatorWorkspace) -> int:
    """Fit a direction, drop the terms below a random cutoff, and refit. Return the number of remaining terms."""
    rows, signed_weights = workspace.row_indices[:n_rows], workspace.signed_weights[:n_rows]
    raw_values = context.sample.raw_values
    cutoff = _MAX_WEAK_TERM_FRACTION * draw_uniform(workspace.rng_state) * draw_uniform(workspace.rng_state)
    for min_fraction in (cutoff, 0.0):
        term_indices, direction = workspace.term_indices[:n_terms], workspace.direction[:n_terms]
        fit_direction(
            term_indices, raw_values, context.feature_info, rows, signed_weights, workspace.normal_equations, direction
        )
        n_terms = drop_weak_terms(term_indices, direction, min_fraction, context.min_terms)
        if n_terms == len(term_indices):
            break
    return n_terms


@inlined
def _add_random_terms(n_terms: int, feature_info: EvolutionFeatureInfo, workspace: OperatorWorkspace) -> int:
    """Add one random term or, with probability 1/3, fill up to `max_terms`. Return the new number of terms."""
    n_numeric_features = len(feature_info.numeric_to_feature_index)
    max_terms = len(workspace.term_indices)
    target_count = max_terms if draw_integer(workspace.rng_state, 3) == 0 else min(n_terms + 1, max_terms)
    while n_terms < target_count:
        n_terms = add_term(workspace.term_indices, n_terms, draw_integer(workspace.rng_state, n_numeric_features))
    return n_terms


@inlined
def _draw_differing_feature(bin_indices: Array, row: int, other_row: int, rng_state: Array) -> int:
    """Return a random feature in which the two rows differ, or the last one drawn if none is found."""
    n_features = len(bin_indices)
    feature = 0
    for _ in range(min(_FEATURE_DRAWS_PER_FEATURE * n_features, _MAX_FEATURE_DRAWS)):
        feature = draw_integer(rng_state, n_features)
        if bin_indices[feature, row] != bin_indices[feature, other_row]:
            break
    return feature


@noinline
def propose_new_split(use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace) -> SplitProposalScore:
    """Propose a split from a random dipole: one row that should go left and one that should go right.

    With probability 1/4 it is a random split between the two rows, and otherwise the best split on several features
    in which they differ. A numeric split may then be extended to an oblique one.
    """
    sample, feature_info = context.sample, context.feature_info
    rng_state = workspace.rng_state
    out, trial_split = workspace.candidate_splits[0], workspace.candidate_splits[1]
    n_doublings = draw_integer(rng_state, 3)
    max_rows = _BASE_SAMPLE_ROWS << n_doublings
    if n_doublings == 2:
        max_rows = max(max_rows, _SAMPLE_ROWS_PER_CATEGORY * context.max_category_bins)
    n_rows = draw_split_sample(sample, workspace, max_rows)
    is_random = draw_integer(rng_state, 4) == 0
    best = create_invalid_score()
    left_index = draw_row_with_sign(workspace.signed_weights[:n_rows], 1, rng_state)
    right_index = draw_row_with_sign(workspace.signed_weights[:n_rows], -1, rng_state)
    if min(left_index, right_index) < 0:
        return best
    left_row, right_row = workspace.row_indices[left_index], workspace.row_indices[right_index]

    max_candidates = min(len(sample.bin_indices), _MAX_CANDIDATE_FEATURES)
    n_candidates = 1 if is_random else 1 + draw_integer(rng_state, max_candidates)
    for _ in range(n_candidates):
        feature = _draw_differing_feature(sample.bin_indices, left_row, right_row, rng_state)
        left_bin = signed(sample.bin_indices[feature, left_row])
        right_bin = signed(sample.bin_indices[feature, right_row])
        if is_random and left_bin != right_bin:
            proposal = draw_dipole_split(feature, left_bin, right_bin, feature_info, rng_state, trial_split)
        else:
            proposal = _fit_feature_split(feature, n_rows, use_gini, context, workspace, trial_split)
        if proposal.score > best.score:
            best = proposal
            copy_split(trial_split, out)
    if best.score < 0:
        return best
    numeric_index = feature_info.feature_to_numeric_index[out[FEATURE]]
    if numeric_index < 0 or (context.min_terms == 1 and draw_integer(rng_state, 3)):
        return best

    n_terms = add_term(workspace.term_indices, 0, numeric_index)
    n_terms = _add_random_terms(n_terms, feature_info, workspace)
    n_rows = draw_split_sample(sample, workspace, _BASE_SAMPLE_ROWS)
    if is_random:  # the boundary is perpendicular to the line between the two rows
        for term in range(n_terms):
            right_value = standardize_value(sample.raw_values, workspace.term_indices[term], right_row, feature_info)
            left_value = standardize_value(sample.raw_values, workspace.term_indices[term], left_row, feature_info)
            workspace.direction[term] = right_value - left_value
    else:
        n_terms = _fit_sparse_direction(n_terms, n_rows, context, workspace)
    return _build_split_from_direction(n_terms, n_rows, _NEW_SPLIT_PRECISION, use_gini, context, workspace)


@noinline
def propose_parallel_split(
    node: Array, use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace
) -> SplitProposalScore:
    """Propose the terms of the oblique `node` with a new threshold, so that parallel boundaries reuse a direction."""
    copy_split(node, workspace.candidate_splits[0])
    n_rows = draw_split_sample(context.sample, workspace, _THRESHOLD_SAMPLE_ROWS)
    return _fit_candidate_threshold(n_rows, use_gini, context, workspace)


@inlined
def _shift_threshold(node: Array, distance: float, feature_info: EvolutionFeatureInfo, out: Array) -> None:
    """Write the node's numeric or oblique split to `out`, with its threshold moved by `distance` scales.

    Missing values go left if `distance` is positive and right if it is negative.
    """
    copy_split(node, out)
    if node[FEATURE] == OBLIQUE:
        scale = estimate_projection_center_and_scale(node, feature_info)[1]
        out[THRESHOLD] = float_to_bits(bits_to_float(node[THRESHOLD]) + distance * scale)
        out[RULE] = MISSING_RIGHT if distance < 0 else 0
    else:
        n_bins = feature_info.n_bins[node[FEATURE]]
        distance_bins = signed(distance * n_bins / _SCALES_PER_FEATURE_RANGE) + (1 if distance > 0 else -1)
        threshold = (node[RULE] >> PAYLOAD_SHIFT) + distance_bins
        missing_flag = MISSING_RIGHT if distance < 0 and threshold > 0 else 0
        out[RULE] = (min(max(threshold, 0), n_bins - 1) << PAYLOAD_SHIFT) | missing_flag


@inlined
def _mark_boundary_band(node: Array, half_width: float, context: OperatorContext, workspace: OperatorWorkspace) -> None:
    """Keep only the marked rows that are within `half_width` scales of the node's threshold or have a missing value."""
    sample = context.sample
    marked_rows = workspace.row_masks[MARKED_ROWS]
    mask_buffer = workspace.mask_stack[0]
    upper_split, lower_split = workspace.candidate_splits[0], workspace.candidate_splits[1]
    _shift_threshold(node, half_width, context.feature_info, upper_split)
    _shift_threshold(node, -half_width, context.feature_info, lower_split)
    for tile in range(len(sample.tiles)):
        mask = load_marked_rows(marked_rows, sample, tile)
        below_upper = compute_left_mask(upper_split, sample, tile, mask, mask_buffer)
        below_lower = compute_left_mask(lower_split, sample, tile, below_upper, mask_buffer)
        store_marked_rows(marked_rows, sample, tile, mask_buffer, below_upper ^ below_lower)


@noinline
def propose_refined_split(node: Array, context: OperatorContext, workspace: OperatorWorkspace) -> SplitProposalScore:
    """Propose a variation of the node's split.

    A univariate split usually gets the best threshold or category set for its feature. Otherwise the boundary is
    rotated, using the rows in a band of random width around it.
    """
    sample, feature_info = context.sample, context.feature_info
    rng_state = workspace.rng_state
    feature = node[FEATURE]
    if feature != OBLIQUE and (feature_info.feature_to_numeric_index[feature] < 0 or draw_integer(rng_state, 3)):
        is_high_cardinality = node[RULE] & CATEGORICAL and feature_info.n_bins[feature] > MAX_LOW_CARDINALITY
        max_rows = _UNLIMITED_SAMPLE_ROWS if is_high_cardinality else _THRESHOLD_SAMPLE_ROWS
        n_rows = draw_split_sample(sample, workspace, max_rows)
        return _fit_feature_split(feature, n_rows, False, context, workspace, workspace.candidate_splits[0])

    half_width = 2.0 / (1 << draw_integer(rng_state, _MAX_BAND_HALVINGS + 1))
    variant = draw_integer(rng_state, _N_REFINEMENT_VARIANTS)
    _mark_boundary_band(node, half_width, context, workspace)
    n_rows = draw_split_sample(sample, workspace, _BASE_SAMPLE_ROWS)
    if feature != OBLIQUE:
        n_terms = add_term(workspace.term_indices, 0, feature_info.feature_to_numeric_index[feature])
        variant = 0  # a univariate split can be rotated only by adding terms
    else:
        n_terms = read_terms(node, feature_info, workspace.term_indices, workspace.direction)

    if variant < _REFIT_BOUND:
        if variant < _ADD_TERMS_BOUND:
            n_terms = _add_random_terms(n_terms, feature_info, workspace)
        n_terms = _fit_sparse_direction(n_terms, n_rows, context, workspace)
    elif variant < _PERTURB_BOUND:
        term = draw_integer(rng_state, n_terms)
        relative_change = half_width * (draw_uniform(rng_state) - 0.5)
        workspace.direction[term] += relative_change * estimate_projection_center_and_scale(node, feature_info)[1]
    else:
        n_terms = drop_weak_terms(workspace.term_indices[:n_terms], workspace.direction[:n_terms], 1.0, n_terms - 1)
    precision = half_width / 8  # rounding must move the boundary by much less than the band's width
    return _build_split_from_direction(n_terms, n_rows, precision, False, context, workspace)


@inlined
def propose_perturbed_split(node: Array, context: OperatorContext, workspace: OperatorWorkspace) -> SplitProposalScore:
    """Propose a small random change to the node's univariate split.

    It does not use the marked rows, so it can find improvements that the sample is too small to show.
    """
    copy_split(node, workspace.candidate_splits[0])
    perturb_univariate_split(workspace.candidate_splits[0], context.feature_info, workspace.rng_state)
    return SplitProposalScore(0.0, False)
