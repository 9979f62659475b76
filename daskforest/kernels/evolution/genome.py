"""The array layout of an evolving tree, its editing operations, and the random number generator of the operators.

A *tree* is int64[n_nodes, node_width], with one row for each node in preorder: a node's left child is the next row.
*Packed trees* are several trees concatenated. A node's row holds its whole split, so a subtree can be moved by a
plain copy. Floats are stored as their bit patterns.

A node is *stale* from the time that an edit may have changed which rows reach it until its fitness is evaluated.
An *oblique* split compares a *projection*, the sum of its *terms* (coefficient times raw value), with a threshold.

`rng_state` is int64[2]: the key of a counter-based generator, and the number of values drawn so far.
"""

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, noinline
from daskforest.kernels.common.hashing import draw_uniform_bits

# The columns of a node that describe its subtree.
SUBTREE_SIZE = 0  # in nodes
IS_STALE = 1
LABEL = 2  # the majority class
WEIGHT = 3  # of the rows that reach the node
CORRECT_WEIGHT = 4  # of the rows that the subtree classifies correctly
N_EXTRA_TERMS = 5  # the terms of the subtree's oblique splits, beyond one for each split

# The columns of a node that describe its split.
FEATURE = 6  # a feature index, LEAF or OBLIQUE
RULE = 7  # as in `core.dtypes`; an oblique split uses only MISSING_RIGHT
THRESHOLD = 8  # an oblique split sends a row left if its projection is at most this
PAYLOAD_LENGTH = 9
PAYLOAD = 10  # from here on: a category bitset in 32-bit words, or oblique terms as (numeric index, coefficient)

LEAF = -1
OBLIQUE = -2


@inlined
def draw_integer(rng_state: Array, upper_bound: int) -> int:
    """Return a random integer in `range(upper_bound)`, and advance `rng_state`."""
    rng_state[1] += 1
    return draw_uniform_bits(rng_state[0], rng_state[1]) % upper_bound


@inlined
def draw_uniform(rng_state: Array) -> float:
    """Return a random float in [0, 1), and advance `rng_state`."""
    return draw_integer(rng_state, 2**53) / 2.0**53


@inlined
def is_leaf(node: Array) -> bool:
    """Return whether `node`, one row of a tree, has no split."""
    return node[FEATURE] == LEAF


@inlined
def get_right_child(tree: Array, node_index: int) -> int:
    """Return the index of the right child, which follows the left subtree."""
    return node_index + 1 + tree[node_index + 1, SUBTREE_SIZE]


@inlined
def get_child_on_path(tree: Array, node_index: int, descendant: int) -> int:
    """Return the child of `node_index` whose subtree contains `descendant`."""
    right_child = get_right_child(tree, node_index)
    return node_index + 1 if descendant < right_child else right_child


@inlined
def compute_node_depth(tree: Array, node_index: int) -> int:
    """Return the number of splits above the node."""
    ancestor = 0
    depth = 0
    while ancestor != node_index:
        ancestor = get_child_on_path(tree, ancestor, node_index)
        depth += 1
    return depth


@inlined
def _copy_columns(source: Array, target: Array, first_column: int) -> None:
    for column in range(first_column, PAYLOAD + source[PAYLOAD_LENGTH]):
        target[column] = source[column]


@inlined
def copy_split(source: Array, target: Array) -> None:
    """Copy the split of node `source` to node `target`, without the subtree columns."""
    _copy_columns(source, target, FEATURE)


@inlined
def has_same_split(node: Array, other: Array) -> bool:
    """Return whether the split columns of the two nodes are equal."""
    column = FEATURE
    while column < PAYLOAD + node[PAYLOAD_LENGTH] and node[column] == other[column]:
        column += 1
    return column == PAYLOAD + node[PAYLOAD_LENGTH]


@inlined
def set_split(node: Array, feature: int, rule: int) -> None:
    """Set the node's feature and rule, and clear its threshold and payload."""
    node[FEATURE] = feature
    node[RULE] = rule
    node[THRESHOLD] = 0
    node[PAYLOAD_LENGTH] = 0


@inlined
def make_leaf(node: Array) -> None:
    """Turn `node` into a leaf. The caller must remove any descendants."""
    node[SUBTREE_SIZE] = 1
    node[N_EXTRA_TERMS] = 0
    set_split(node, LEAF, 0)


@noinline
def move_nodes(source: Array, source_start: int, target: Array, target_start: int, n_nodes: int) -> None:
    """Copy `n_nodes` consecutive nodes. The two ranges may overlap in one array."""
    for index in range(n_nodes):
        offset = index if target_start <= source_start else n_nodes - 1 - index
        _copy_columns(source[source_start + offset], target[target_start + offset], 0)


@inlined
def append_subtree(source: Array, node_index: int, target: Array, target_start: int) -> int:
    """Copy the subtree at `source[node_index]` to `target[target_start:]`, and return the index after its end."""
    move_nodes(source, node_index, target, target_start, source[node_index, SUBTREE_SIZE])
    return target_start + source[node_index, SUBTREE_SIZE]


@inlined
def mark_stale(tree: Array, node_index: int) -> None:
    """Mark the node and all its descendants as stale."""
    for descendant in range(node_index, node_index + tree[node_index, SUBTREE_SIZE]):
        tree[descendant, IS_STALE] = 1


@noinline
def replace_subtree(tree: Array, node_index: int, replacement: Array) -> None:
    """Replace the subtree at `node_index` with a stale copy of the subtree at `replacement[0]`.

    `replacement` must not overlap `tree`, and `tree` must have enough rows for the result.
    """
    stop = node_index + tree[node_index, SUBTREE_SIZE]
    size_change = replacement[0, SUBTREE_SIZE] - tree[node_index, SUBTREE_SIZE]
    move_nodes(tree, stop, tree, stop + size_change, tree[0, SUBTREE_SIZE] - stop)
    ancestor = 0
    while ancestor != node_index:
        tree[ancestor, SUBTREE_SIZE] += size_change
        ancestor = get_child_on_path(tree, ancestor, node_index)
    append_subtree(replacement, 0, tree, node_index)
    mark_stale(tree, node_index)


@noinline
def swap_children(tree: Array, node_index: int, subtree_buffer: Array) -> None:
    """Exchange the node's left and right subtrees and mark them as stale. `subtree_buffer` is overwritten."""
    append_subtree(tree, node_index, subtree_buffer, 0)
    new_right_child = append_subtree(subtree_buffer, get_right_child(subtree_buffer, 0), tree, node_index + 1)
    append_subtree(subtree_buffer, 1, tree, new_right_child)
    mark_stale(tree, node_index)
