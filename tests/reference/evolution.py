"""Reference implementations for evolved trees: row-by-row routing, fitness, and an interpreter of printed rules.

A `tree` is a sequence of nodes in the layout of `daskforest.kernels.evolution.genome`.
"""

import ast
import re
import struct

import numpy as np
import pandas as pd

from daskforest.core.dtypes import CATEGORICAL, MISSING_BIN, MISSING_RIGHT, PAYLOAD_SHIFT
from daskforest.kernels.evolution import genome

_OR_MISSING_SUFFIX = " or missing)"


def _bits_to_float(bits):
    return struct.unpack("<d", struct.pack("<q", bits))[0]


def _is_routed_left(node, bin_indices, raw_values):
    rule = node[genome.RULE]
    payload = node[genome.PAYLOAD :][: node[genome.PAYLOAD_LENGTH]]
    missing_goes_left = not rule & MISSING_RIGHT
    if node[genome.FEATURE] == genome.OBLIQUE:
        projection = 0.0
        for numeric_index, coefficient_bits in zip(payload[::2], payload[1::2], strict=True):
            projection += _bits_to_float(coefficient_bits) * raw_values[numeric_index]
        if np.isnan(projection):
            return missing_goes_left
        return projection <= _bits_to_float(node[genome.THRESHOLD])
    bin_index = bin_indices[node[genome.FEATURE]]
    if rule & CATEGORICAL:
        return bool((payload[bin_index // 32] >> (bin_index % 32)) & 1)
    if bin_index == MISSING_BIN:
        return missing_goes_left
    return bin_index <= rule >> PAYLOAD_SHIFT


def count_leaf_classes(tree, rows, n_classes):
    """Return the class weights in each leaf, as [n_nodes, n_classes].

    Each of `rows` is (bin indices, class index, weight, raw values).
    """
    counts = np.zeros((len(tree), n_classes), int)
    for bin_indices, label, weight, raw_values in rows:
        node_index = 0
        while tree[node_index][genome.FEATURE] != genome.LEAF:
            left_child = node_index + 1
            right_child = left_child + tree[left_child][genome.SUBTREE_SIZE]
            node_index = left_child if _is_routed_left(tree[node_index], bin_indices, raw_values) else right_child
        counts[node_index, label] += weight
    return counts


def compute_fitness(tree, counts, alpha, term_cost):
    """Return the weighted accuracy minus the complexity penalty, from the class weights in each leaf."""
    n_leaves = sum(node[genome.FEATURE] == genome.LEAF for node in tree)
    oblique_nodes = [node for node in tree if node[genome.FEATURE] == genome.OBLIQUE]
    n_extra_terms = sum(node[genome.PAYLOAD_LENGTH] // 2 - 1 for node in oblique_nodes)
    accuracy = counts.max(axis=1).sum() / counts.sum()
    return accuracy - alpha * (n_leaves + term_cost * n_extra_terms)


def apply_rules(text, frame):
    """Return, for each row of `frame`, the predictions of all the rules in `text` that match it."""
    formulas = dict(re.findall(r"^(sum\d+) = (.*)$", text, re.MULTILINE))
    rules = re.findall(r"^if (.*) then \w+ = (.*)  \[", text, re.MULTILINE)
    predictions = []
    for record in frame.to_dict("records"):
        row = {name: np.nan if pd.isna(value) else value for name, value in record.items()}
        row |= {name: eval(formula, row.copy()) for name, formula in formulas.items()}
        row_predictions = []
        for conditions, prediction in rules:
            if all(_evaluate_condition(condition, row) for condition in conditions.split(" and ")):
                row_predictions.append(ast.literal_eval(prediction))
        predictions.append(row_predictions)
    return predictions


def _evaluate_condition(condition, row):
    """Evaluate one printed condition, such as `(1 < x <= 2 or missing)`, by translating it to Python."""
    allows_missing = condition.endswith(_OR_MISSING_SUFFIX)
    if allows_missing:
        condition = condition[1 : -len(_OR_MISSING_SUFFIX)]
    operands = re.split(r" (?:<=|<|>|!=|=|not in|in|is) ", condition)
    variable = operands[1] if len(operands) == 3 else operands[0]  # an interval has it in the middle
    value = eval(variable, row.copy())
    is_missing = value != value
    if condition.endswith(" missing"):
        return not is_missing if condition.endswith(" is not missing") else is_missing
    if is_missing:
        return allows_missing
    expression = condition.replace(" = ", " == ").replace(" is true", "").replace(" is false", " == 0")
    return eval(expression, row.copy())
