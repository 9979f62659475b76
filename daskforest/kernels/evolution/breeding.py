"""Create a generation's offspring by selection, crossover and mutation. `genome` defines the layout of a tree.

An offspring's random numbers depend only on the generation's key and on its index in the generation, so any task can
create any range of offspring. Offspring 2i and 2i + 1 are a crossover pair.
"""

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel, noinline
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.hashing import mix_key
from daskforest.kernels.evolution.genome import (
    CORRECT_WEIGHT,
    FEATURE,
    IS_STALE,
    OBLIQUE,
    PAYLOAD,
    SUBTREE_SIZE,
    WEIGHT,
    append_subtree,
    compute_node_depth,
    copy_split,
    draw_integer,
    draw_uniform,
    get_right_child,
    has_same_split,
    is_leaf,
    make_leaf,
    mark_stale,
    replace_subtree,
    swap_children,
)
from daskforest.kernels.evolution.proposals import (
    OperatorContext,
    propose_new_split,
    propose_parallel_split,
    propose_perturbed_split,
    propose_refined_split,
)
from daskforest.kernels.evolution.split_sample import (
    OperatorWorkspace,
    mark_class_contrast,
    mark_node_rows,
    mark_split_sensitive_rows,
)
from daskforest.kernels.evolution.univariate_splits import SplitProposalScore

MAX_INITIAL_SPLITS = 12  # in a tree of the first generation, and in a regrown subtree

_MAX_LEAF_MUTATION_SPLITS = 3
_SELECTION_STREAM, _CROSSOVER_STREAM, _MUTATION_STREAM = range(3)  # independent random number streams
_CROSS_SUBTREES, _CROSS_SPLITS, _CROSS_CHILDREN = range(3)  # what a crossover exchanges

# The mutations of an internal node. The first three change only its split.
_REFINE_SPLIT = 0  # refit the split
_PERTURB_SPLIT = 1  # change the split slightly at random
_REPLACE_SPLIT = 2  # replace the split with a new one
_PRUNE = 3  # replace the subtree with a leaf
_HOIST_CHILD = 4  # replace the subtree with that of one child
_SWAP_SPLITS = 5  # exchange the split with that of a descendant
_INSERT_EXISTING_SPLIT = 6  # insert a copy of one of the tree's splits above the node
_INSERT_NEW_SPLIT = 7  # insert a new split above the node
_REGROW = 8  # replace the subtree with a new one
# A mutation is drawn uniformly from this table, so repetitions set the probabilities.
_MUTATION_TABLE = (
    (_REFINE_SPLIT,) * 7
    + (_REPLACE_SPLIT,) * 3
    + (_PERTURB_SPLIT, _HOIST_CHILD, _INSERT_EXISTING_SPLIT, _INSERT_NEW_SPLIT) * 2
    + (_PRUNE, _SWAP_SPLITS, _REGROW)
)


def compute_node_width(max_terms: int, max_category_bins: int) -> int:
    """Return the number of int64 columns that a node needs for the largest oblique or categorical split."""
    return PAYLOAD + max(2 * max_terms, count_bitset_words(max_category_bins))


def compute_max_offspring_nodes(max_parent_nodes: int) -> int:
    """Return the maximum size of an offspring during breeding. Crossover and mutation can each double a tree."""
    return 4 * max_parent_nodes + 2 * MAX_INITIAL_SPLITS + 1


@inlined
def _seed_rng(rng_state: Array, key: int, stream: int, index: int) -> None:
    rng_state[0] = mix_key(mix_key(key, stream), index)
    rng_state[1] = 0


@inlined
def _select_parent(key: int, offspring_index: int, ranked_offsets: Array, rng_state: Array) -> int:
    """Return a parent's offset by linear ranking: the better of two uniform ranks has a linearly falling density."""
    _seed_rng(rng_state, key, _SELECTION_STREAM, offspring_index)
    n_parents = len(ranked_offsets)
    return ranked_offsets[min(draw_integer(rng_state, n_parents), draw_integer(rng_state, n_parents))]


@inlined
def _draw_node(tree: Array, subtree_root: int, select_leaf: bool, rng_state: Array) -> int:
    """Return a random leaf of the subtree if `select_leaf`, and otherwise an internal node. One must exist."""
    while True:
        node_index = subtree_root + draw_integer(rng_state, tree[subtree_root, SUBTREE_SIZE])
        if is_leaf(tree[node_index]) == select_leaf:
            return node_index


@inlined
def _select_mutation_node(tree: Array, rng_state: Array) -> int:
    """Return the one of two random leaves, or of two internal nodes, that misclassifies more weight.

    Half the time, internal nodes are compared by depth instead, and the deeper one is returned.
    """
    select_leaf = is_leaf(tree[0]) or draw_integer(rng_state, 2) == 0
    first = _draw_node(tree, 0, select_leaf, rng_state)
    second = _draw_node(tree, 0, select_leaf, rng_state)
    if not select_leaf and draw_integer(rng_state, 2):
        return first if compute_node_depth(tree, first) >= compute_node_depth(tree, second) else second
    first_error = tree[first, WEIGHT] - tree[first, CORRECT_WEIGHT]
    second_error = tree[second, WEIGHT] - tree[second, CORRECT_WEIGHT]
    return first if first_error >= second_error else second


@inlined
def _apply_proposal(tree: Array, node_index: int, proposal: SplitProposalScore, workspace: OperatorWorkspace) -> None:
    """Give the node the split in `workspace.candidate_splits[0]`, unless that is invalid or changes nothing."""
    split = workspace.candidate_splits[0]
    if proposal.score >= 0 and (proposal.is_flipped or not has_same_split(tree[node_index], split)):
        copy_split(split, tree[node_index])
        mark_stale(tree, node_index)
        if proposal.is_flipped:
            swap_children(tree, node_index, workspace.subtree_buffer)


@noinline
def _insert_split_above(tree: Array, node_index: int, split: Array, subtree_buffer: Array) -> None:
    """Replace a subtree with `split` and two copies of the subtree.

    This changes no prediction. Fitness evaluation then relabels both copies and prunes what is redundant.
    """
    right_child = append_subtree(tree, node_index, subtree_buffer, 1)
    append_subtree(tree, node_index, subtree_buffer, right_child)
    copy_split(split, subtree_buffer[0])
    subtree_buffer[0, SUBTREE_SIZE] = 2 * tree[node_index, SUBTREE_SIZE] + 1
    replace_subtree(tree, node_index, subtree_buffer)


@inlined
def _propose_split(
    tree: Array, use_gini: bool, context: OperatorContext, workspace: OperatorWorkspace
) -> SplitProposalScore:
    """Draw a node of the tree. Propose a split parallel to it if it is oblique, and otherwise a new split."""
    template = tree[draw_integer(workspace.rng_state, tree[0, SUBTREE_SIZE])]
    if template[FEATURE] == OBLIQUE:
        return propose_parallel_split(template, use_gini, context, workspace)
    return propose_new_split(use_gini, context, workspace)


@inlined
def _insert_new_split(tree: Array, node_index: int, context: OperatorContext, workspace: OperatorWorkspace) -> None:
    """Insert a split that separates classes of the node's rows above the node, if one is found."""
    mark_node_rows(tree, node_index, context.sample, workspace.row_masks, workspace.mask_stack)
    has_two_classes = mark_class_contrast(context.sample, workspace.row_masks, workspace.rng_state)
    if has_two_classes and _propose_split(tree, True, context, workspace).score >= 0:
        _insert_split_above(tree, node_index, workspace.candidate_splits[0], workspace.subtree_buffer)


@noinline
def _grow_subtree(
    tree: Array, subtree_root: int, n_splits: int, context: OperatorContext, workspace: OperatorWorkspace
) -> None:
    """Try `n_splits` times to split a random leaf of the subtree, within `max_nodes` and `max_depth`."""
    for _ in range(n_splits):
        leaf = _draw_node(tree, subtree_root, True, workspace.rng_state)
        if tree[0, SUBTREE_SIZE] < context.max_nodes and compute_node_depth(tree, leaf) < context.max_depth:
            _insert_new_split(tree, leaf, context, workspace)


@inlined
def _mutate_split(
    tree: Array, node_index: int, mutation: int, context: OperatorContext, workspace: OperatorWorkspace
) -> None:
    """Refine, perturb or replace the node's split. An oblique split is refined instead of perturbed."""
    if mutation == _PERTURB_SPLIT and tree[node_index, FEATURE] != OBLIQUE:
        proposal = propose_perturbed_split(tree[node_index], context, workspace)
    else:
        mark_node_rows(tree, node_index, context.sample, workspace.row_masks, workspace.mask_stack)
        mark_split_sensitive_rows(tree, node_index, context.sample, workspace.row_masks, workspace.mask_stack)
        if mutation == _REPLACE_SPLIT:
            proposal = _propose_split(tree, False, context, workspace)
        else:
            proposal = propose_refined_split(tree[node_index], context, workspace)
    _apply_proposal(tree, node_index, proposal, workspace)


@inlined
def _mutate_tree(tree: Array, context: OperatorContext, workspace: OperatorWorkspace) -> None:
    """Apply one random mutation in place. A leaf is always mutated by splitting it."""
    rng_state = workspace.rng_state
    subtree_buffer = workspace.subtree_buffer
    node_index = _select_mutation_node(tree, rng_state)
    mutation = _MUTATION_TABLE[draw_integer(rng_state, len(_MUTATION_TABLE))]
    if is_leaf(tree[node_index]):
        _grow_subtree(tree, node_index, 1 + draw_integer(rng_state, _MAX_LEAF_MUTATION_SPLITS), context, workspace)
    elif mutation <= _REPLACE_SPLIT:
        _mutate_split(tree, node_index, mutation, context, workspace)
    elif mutation == _HOIST_CHILD:
        child = node_index + 1 if draw_integer(rng_state, 2) else get_right_child(tree, node_index)
        append_subtree(tree, child, subtree_buffer, 0)
        replace_subtree(tree, node_index, subtree_buffer)
    elif mutation == _SWAP_SPLITS:
        descendant = _draw_node(tree, node_index, False, rng_state)
        copy_split(tree[descendant], workspace.candidate_splits[0])
        copy_split(tree[node_index], tree[descendant])
        _apply_proposal(tree, node_index, SplitProposalScore(0.0, False), workspace)
    elif mutation == _INSERT_EXISTING_SPLIT:
        search_root = node_index if draw_integer(rng_state, 2) else 0
        source_index = _draw_node(tree, search_root, False, rng_state)
        _insert_split_above(tree, node_index, tree[source_index], subtree_buffer)
    elif mutation == _INSERT_NEW_SPLIT:
        _insert_new_split(tree, node_index, context, workspace)
    else:
        n_splits = 1 + draw_integer(rng_state, min(tree[node_index, SUBTREE_SIZE], MAX_INITIAL_SPLITS))
        if mutation != _REGROW:
            n_splits = 0
        make_leaf(subtree_buffer[0])
        replace_subtree(tree, node_index, subtree_buffer)
        _grow_subtree(tree, node_index, n_splits, context, workspace)


@inlined
def _apply_crossover(tree: Array, mate: Array, is_second_of_pair: bool, workspace: OperatorWorkspace) -> None:
    """Replace a random node's subtree, split or children with those of a random node of `mate`.

    Both offspring of a pair draw the same random numbers, so together they perform an exchange.
    """
    rng_state = workspace.rng_state
    first_draw = draw_integer(rng_state, 2**32)
    second_draw = draw_integer(rng_state, 2**32)
    variant = draw_integer(rng_state, 3)
    node_index = (second_draw if is_second_of_pair else first_draw) % tree[0, SUBTREE_SIZE]
    mate_index = (first_draw if is_second_of_pair else second_draw) % mate[0, SUBTREE_SIZE]
    if variant == _CROSS_SUBTREES or is_leaf(tree[node_index]) or is_leaf(mate[mate_index]):
        replace_subtree(tree, node_index, mate[mate_index:])
    elif variant == _CROSS_SPLITS:
        copy_split(mate[mate_index], workspace.candidate_splits[0])
        _apply_proposal(tree, node_index, SplitProposalScore(0.0, False), workspace)
    else:  # _CROSS_CHILDREN: keep the node's split, with the mate's children in random order
        copy_split(tree[node_index], workspace.candidate_splits[0])
        replace_subtree(tree, node_index, mate[mate_index:])
        is_flipped = draw_integer(rng_state, 2) == 0
        _apply_proposal(tree, node_index, SplitProposalScore(0.0, is_flipped), workspace)


@inlined
def _is_within_limits(tree: Array, context: OperatorContext) -> bool:
    n_nodes = tree[0, SUBTREE_SIZE]
    if n_nodes > 2 * context.max_depth + 1:  # a smaller tree cannot be too deep
        for node_index in range(n_nodes):
            if compute_node_depth(tree, node_index) > context.max_depth:
                return False
    return n_nodes <= context.max_nodes


@kernel
def generate_offspring(
    parents: Array,
    ranked_offsets: Array,
    key: int,
    start: int,
    stop: int,
    context: OperatorContext,
    workspace: OperatorWorkspace,
    out: Array,
) -> int:
    """Write offspring `range(start, stop)` of the next generation to `out` as packed trees; return the node count.

    `ranked_offsets` has the start of each tree in `parents`, fittest first. If it is empty, the first generation is
    grown instead. An offspring that exceeds `max_nodes` or `max_depth` is replaced with a copy of its parent.
    """
    rng_state = workspace.rng_state
    n_nodes = 0
    for offspring_index in range(start, stop):
        tree = out[n_nodes:]
        if not len(ranked_offsets):
            _seed_rng(rng_state, key, _MUTATION_STREAM, offspring_index)
            make_leaf(tree[0])
            tree[0, IS_STALE] = 1
            _grow_subtree(tree, 0, 1 + draw_integer(rng_state, MAX_INITIAL_SPLITS), context, workspace)
        else:
            parent_offset = _select_parent(key, offspring_index, ranked_offsets, rng_state)
            mate_offset = _select_parent(key, offspring_index ^ 1, ranked_offsets, rng_state)
            append_subtree(parents, parent_offset, tree, 0)
            _seed_rng(rng_state, key, _CROSSOVER_STREAM, offspring_index // 2)
            if draw_uniform(rng_state) < context.crossover_rate:
                _apply_crossover(tree, parents[mate_offset:], offspring_index % 2 == 1, workspace)
            _seed_rng(rng_state, key, _MUTATION_STREAM, offspring_index)
            if draw_uniform(rng_state) < context.mutation_rate:
                _mutate_tree(tree, context, workspace)
            if not _is_within_limits(tree, context):
                append_subtree(parents, parent_offset, tree, 0)
        n_nodes += tree[0, SUBTREE_SIZE]
    return n_nodes
