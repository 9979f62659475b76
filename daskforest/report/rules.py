"""Format a classification tree as rules, in terms of the table's columns: one rule for each leaf.

A *variable* is what a split tests: a column, or the weighted sum of columns of an oblique split. A rule has one
condition for each variable on the leaf's path. It describes the *constraint* on that variable: the bins that pass all
of the path's splits on it.
"""

import keyword
import math
import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, MISSING_BIN, MISSING_RIGHT, PAYLOAD_SHIFT, Array, Tree
from daskforest.core.schema import ColumnType, Schema
from daskforest.core.text import escape_unprintable
from daskforest.model.metadata import TreeMetadata
from daskforest.model.nodes import build_node_arrays
from daskforest.model.oblique_splits import format_exact_number
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.report.rendering import format_percent, get_bin_edges, is_date_column

_MAX_ROUNDING_FRACTION = 1e-3  # of the narrower adjacent bin: how far a threshold may be rounded down
_MAX_ROUNDED_DIGITS = 16
_MAX_INLINE_TERMS = 2  # a longer sum gets a name, and is defined before the rules
_MAX_DATE_SECONDS = 2.5e11  # near the year 9999
_RESERVED_NAME_PATTERN = re.compile(r"sum\d+|then|missing")


class _RuleVariable(NamedTuple):
    name: str
    bin_edges: Array  # for a sum, the thresholds of all oblique splits on it
    column: int | None = None  # None for a sum


class _BinConstraint(NamedTuple):
    variable: _RuleVariable
    is_allowed: Array  # bool, by bin index
    shows_missing: bool  # whether the condition says "or missing" if the missing bin is allowed


def format_rules(model: TreeEnsemble, exact: bool = False) -> list[str]:
    """Return the definitions of any long sums, and then a rule for each leaf of the model's first tree.

    With `exact`, the rules hold for every possible row. Otherwise thresholds are rounded, and missing values are
    mentioned only for splits that a missing value reached in training.
    """
    metadata = model.metadata
    schema = metadata.schema
    tree = model.get_tree(0)
    sum_variables, lines = _define_sum_variables(metadata)
    splits_with_missing = (model.artifacts.history or {}).get("gappy_splits", ())
    left_constraints = [
        _build_left_constraint(tree, split_index, metadata, sum_variables, exact or split_index in splits_with_missing)
        for split_index in range(len(tree.splits))
    ]

    nodes = build_node_arrays(tree, metadata)
    node_weights = nodes.weighted_n_node_samples
    target_name = _format_name(schema.target.names[0]) if schema.target.names else "class"
    weight_unit = "weight" if schema.weights or metadata.params.class_weight else "rows"
    leaf_nodes = np.flatnonzero(nodes.children_left < 0)
    for node, constraints in zip(leaf_nodes, _iter_leaf_constraints(tree, left_constraints), strict=True):
        class_fractions = nodes.value[node, 0]
        prediction = f"{target_name} = {_format_literal(metadata.classes[class_fractions.argmax()])}"
        support = format_percent(node_weights[node] / node_weights[0])
        statistics = f"[{support} of {weight_unit}, {format_percent(class_fractions.max())} right]"
        if constraints:
            conditions = " and ".join(_format_condition(constraint, schema, exact) for constraint in constraints)
            lines.append(f"if {conditions} then {prediction}  {statistics}")
        else:
            lines.append(f"always {prediction}  {statistics}")
    return lines


def _define_sum_variables(metadata: TreeMetadata) -> tuple[list[_RuleVariable], list[str]]:
    """Return the variable of each oblique split, and the lines that define the named sums."""
    oblique_splits = metadata.oblique_splits
    if oblique_splits is None:
        return [], []

    def format_column_name(column: int) -> str:
        return _format_name(metadata.schema.get_column_name(column))

    formulas = [oblique_splits.format_formula(index, format_column_name) for index in range(len(oblique_splits))]
    names_by_formula: dict[str, str] = {}
    for formula, n_terms in zip(formulas, np.diff(oblique_splits.term_offsets), strict=True):
        if n_terms > _MAX_INLINE_TERMS and formula not in names_by_formula:
            names_by_formula[formula] = f"sum{len(names_by_formula) + 1}"
    variables = []
    for formula in formulas:
        thresholds = np.unique(oblique_splits.thresholds[np.equal(formulas, formula)])
        variables.append(_RuleVariable(names_by_formula.get(formula, formula), thresholds))
    return variables, [f"{name} = {formula}" for formula, name in names_by_formula.items()]


def _build_left_constraint(
    tree: Tree, split_index: int, metadata: TreeMetadata, sum_variables: list[_RuleVariable], shows_missing: bool
) -> _BinConstraint:
    """Return the bins that one split sends left."""
    schema = metadata.tree_schema  # it has one more feature for each oblique split
    feature = int(tree.splits["feature"][split_index])
    rule = int(tree.splits["rule"][split_index])
    column = int(schema.feature_columns[feature])
    variable = _RuleVariable(_format_name(schema.get_column_name(column)), get_bin_edges(schema, feature), column)
    if rule & CATEGORICAL:
        bitset_bytes = tree.category_sets[rule >> PAYLOAD_SHIFT :].astype("<u4").view(np.uint8)
        goes_left = np.unpackbits(bitset_bytes, count=schema.n_bins[feature], bitorder="little") > 0
        return _BinConstraint(variable, goes_left, shows_missing)

    last_left_bin = rule >> PAYLOAD_SHIFT
    if feature >= metadata.schema.n_features:  # translate the split's single edge to the edges of its sum
        threshold = variable.bin_edges[0]
        variable = sum_variables[feature - metadata.schema.n_features]
        last_left_bin += int(variable.bin_edges.searchsorted(threshold))
    goes_left = np.arange(len(variable.bin_edges) + 2) <= last_left_bin
    goes_left[MISSING_BIN] = not rule & MISSING_RIGHT
    return _BinConstraint(variable, goes_left, shows_missing)


def _iter_leaf_constraints(tree: Tree, left_constraints: list[_BinConstraint]) -> Iterator[list[_BinConstraint]]:
    """Yield the constraints of each leaf, from left to right."""
    # An entry is a subtree: the index of its first split, its number of splits, and its constraints by variable name.
    stack: list[tuple[int, int, dict[str, _BinConstraint]]] = [(0, len(tree.splits), {})]
    while stack:
        split_index, n_splits, constraints = stack.pop()
        if not n_splits:
            yield list(constraints.values())
            continue
        left_constraint = left_constraints[split_index]
        right_constraint = left_constraint._replace(is_allowed=~left_constraint.is_allowed)
        n_left_splits = int(tree.splits["n_left"][split_index])
        n_right_splits = n_splits - 1 - n_left_splits
        stack.append((split_index + 1 + n_left_splits, n_right_splits, _add_constraint(constraints, right_constraint)))
        stack.append((split_index + 1, n_left_splits, _add_constraint(constraints, left_constraint)))


def _add_constraint(constraints: dict[str, _BinConstraint], constraint: _BinConstraint) -> dict[str, _BinConstraint]:
    """Return a copy of `constraints` with `constraint`, intersected with any earlier one on the same variable."""
    previous = constraints.get(constraint.variable.name)
    if previous is not None:
        constraint = constraint._replace(
            is_allowed=previous.is_allowed & constraint.is_allowed,
            shows_missing=previous.shows_missing or constraint.shows_missing,
        )
    return constraints | {constraint.variable.name: constraint}


def _format_name(name: str) -> str:
    """Enclose `name` in backticks if it could be misread as several words, or as the syntax of a rule."""
    if name.isidentifier() and not keyword.iskeyword(name) and not _RESERVED_NAME_PATTERN.fullmatch(name):
        return name
    escaped_name = escape_unprintable(name).replace("`", "``")
    return f"`{escaped_name}`"


def _format_literal(value: object) -> str:
    """Quote text. `str` first removes the type name that a NumPy string has in its `repr`."""
    return repr(str(value)) if isinstance(value, str) else str(value)


def _format_condition(constraint: _BinConstraint, schema: Schema, exact: bool) -> str:
    variable = constraint.variable
    is_present_bin_allowed = constraint.is_allowed[1:]
    if not is_present_bin_allowed.any():
        return f"{variable.name} is missing"
    if is_present_bin_allowed.all():
        return f"{variable.name} is not missing"

    if variable.column is not None and variable.column in schema.categories:
        text = _format_category_condition(variable.name, schema.categories[variable.column], is_present_bin_allowed)
    elif variable.column is not None and schema.column_types[variable.column] == ColumnType.BOOLEAN:
        text = f"{variable.name} is {'false' if is_present_bin_allowed[0] else 'true'}"
    else:
        text = _format_interval_condition(variable, is_present_bin_allowed, schema, exact)
    if constraint.shows_missing and constraint.is_allowed[MISSING_BIN]:
        return f"({text} or missing)"
    return text


def _format_category_condition(name: str, categories: Sequence[str], is_allowed: Array) -> str:
    """`is_allowed` has an entry for each category, and a last one for all other categories, which cannot be listed."""
    is_negated = is_allowed[-1]
    listed_indices = np.flatnonzero(is_allowed[:-1] != is_negated).tolist()
    literals = [_format_literal(categories[index]) for index in listed_indices]
    if len(literals) == 1:
        operator = "!=" if is_negated else "="
        return f"{name} {operator} {literals[0]}"
    operator = "not in" if is_negated else "in"
    return f"{name} {operator} {{{', '.join(literals)}}}"


def _format_interval_condition(variable: _RuleVariable, is_allowed: Array, schema: Schema, exact: bool) -> str:
    """`is_allowed[i]` is for the values above edge i - 1 and up to edge i. The allowed entries are consecutive."""
    allowed_indices = np.flatnonzero(is_allowed)
    lower_bound = _format_bin_edge(variable, allowed_indices[0] - 1, schema, exact)
    upper_bound = _format_bin_edge(variable, allowed_indices[-1], schema, exact)
    if upper_bound is None:
        return f"{variable.name} > {lower_bound}"
    if lower_bound is None:
        return f"{variable.name} <= {upper_bound}"
    return f"{lower_bound} < {variable.name} <= {upper_bound}"


def _format_bin_edge(variable: _RuleVariable, edge_index: int, schema: Schema, exact: bool) -> str | None:
    """Return None if `edge_index` is out of range, which means that the interval is unbounded on that side."""
    if not 0 <= edge_index < len(variable.bin_edges):
        return None
    edge = float(variable.bin_edges[edge_index])
    column = variable.column
    if column is None or not math.isfinite(edge):
        return format_exact_number(edge)
    if is_date_column(schema, column) and abs(edge) < _MAX_DATE_SECONDS:
        timestamp = np.datetime64(math.floor(edge * 1e6), "us")
        return np.datetime_as_string(timestamp, "auto").replace("T", " ") + " UTC"
    if abs(edge) >= 2**53 and len(schema.edge_residuals):  # an integer that float64 may not represent
        first_edge_index = schema.edge_offsets[schema.get_feature_index(column)]
        return str(int(edge) + int(schema.edge_residuals[first_edge_index + edge_index]))

    nearby_edges = variable.bin_edges[max(edge_index - 1, 0) : edge_index + 2].tolist()
    bin_widths = [abs(edge - nearby_edge) for nearby_edge in nearby_edges if nearby_edge != edge]
    tolerance = 0 if exact else _MAX_ROUNDING_FRACTION * min(filter(math.isfinite, bin_widths), default=0)
    text = format_exact_number(_round_down(edge, tolerance))
    return f"{text} s" if schema.column_types[column] == ColumnType.TIME else text


def _round_down(edge: float, tolerance: float) -> float:
    """Return the shortest decimal at most `tolerance` below `edge`. A round value just below it stays on its side."""
    for n_digits in range(1, _MAX_ROUNDED_DIGITS + 1):
        rounded_edge = float(Context(n_digits, ROUND_FLOOR).plus(Decimal(repr(edge))))
        if edge - rounded_edge <= tolerance:
            return rounded_edge
    return edge
