"""Write ONNX, with the TreeEnsemble operator of ai.onnx.ml 5: the first that has float64 sums and set membership.

The graph assembles the inputs into one float64 matrix, applies the operator, and converts its sums to predictions.

A leaf of that operator holds one value for one output. So a tree is written as several *layers*: layer i is a copy of
the tree with each leaf's i-th value, pruned to the leaves that have one.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.schema import Schema
from daskforest.core.version import VERSION
from daskforest.export.columns import (
    build_export_metadata,
    get_export_column_names,
    list_missing_value_strings,
    map_column_category_aliases,
    reserve_unique_name,
)
from daskforest.export.trees import ExportTree, check_export_memory
from daskforest.model.metadata import TreeMetadata
from daskforest.model.nodes import SplitConditions
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.resources import Resources

MAX_TREE_BYTES = 2**31 - 2**26  # a Protocol Buffers message is limited to 2 GiB; the rest is for categories and labels

_ML_DOMAIN = "ai.onnx.ml"
_OPSET_VERSIONS = {"": 21, _ML_DOMAIN: 5}
_IR_VERSION = 10

# Values of the operator's attribute `nodes_modes`.
_BRANCH_LEQ = 0
_BRANCH_LT = 1
_BRANCH_MEMBER = 6

# NaN ends a set in `membership_values`. ONNX Runtime merges adjacent sets of small numbers whose subtrees look alike,
# although they may differ in their classes or in the direction of missing values. It never merges a set that contains
# -1, which is not the index of any category.
_SET_TERMINATOR = (-1.0, np.nan)

# The operator needs a split at every root. A tree of one leaf gets this one, with that leaf as both children.
_PLACEHOLDER_SPLIT = SplitConditions(
    columns=np.zeros(1, int),
    thresholds=np.zeros(1, int),
    is_strict=np.zeros(1, bool),
    missing_go_left=np.zeros(1, bool),
    categories_go_left=np.zeros(1, bool),
    category_offsets=np.zeros(2, int),
    category_indices=np.zeros(0),
)

_MAX_LEAF_BYTES = 41  # in the file, for a leaf and a split
_MEMORY_PER_FILE_BYTE = 8  # an integer takes eight bytes in a message, and the message is copied as it is built
_INTEGER_CHUNK_LENGTH = 2**16


class _TreeLayer(NamedTuple):
    """One value for each leaf of a tree. The arrays are by leaf, and the last two are valid only where `has_value`."""

    has_value: Array
    output_indices: Array
    values: Array


class _OnnxGraphBuilder:
    """Collects the nodes of a graph. A tensor is identified by its name, which the `add_` methods return."""

    def __init__(self, input_names: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._used_names = set(input_names)
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: list[TensorProto] = []

    def add_input(self, name: str, element_type: int, row_shape: Sequence[int] = ()) -> str:
        """`name` must be among the constructor's `input_names`."""
        self._inputs.append(helper.make_tensor_value_info(name, element_type, ["rows", *row_shape]))
        return name

    def add_node(self, operator: str, *input_names: str, **attributes: object) -> str:
        output_name = reserve_unique_name(f"{operator}_{len(self.nodes)}", self._used_names)
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_constant(self, value: ArrayLike) -> str:
        name = reserve_unique_name(f"constant_{len(self._constants)}", self._used_names)
        self._constants.append(numpy_helper.from_array(np.array(value), name))
        return name

    def add_output(self, name: str, tensor_name: str, dtype: np.dtype, row_shape: Sequence[int] = ()) -> None:
        """Expose a tensor as the output `name`, with underscores appended if an input has that name."""
        name = reserve_unique_name(name, self._used_names)
        self.nodes.append(helper.make_node("Identity", [tensor_name], [name]))
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        self._outputs.append(helper.make_tensor_value_info(name, element_type, ["rows", *row_shape]))

    def build_model(self, properties: dict[str, str]) -> onnx.ModelProto:
        """Move the nodes into a model. They are added last, because `make_graph` and `make_model` each copy them."""
        graph = helper.make_graph([], "forest", self._inputs, self._outputs, self._constants)
        onnx_model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()],
            ir_version=_IR_VERSION,
            producer_name="daskforest",
            producer_version=VERSION,
        )
        onnx_model.graph.node.extend(self.nodes)
        self.nodes.clear()
        helper.set_model_props(onnx_model, properties)
        return onnx_model


def write_model(model: TreeEnsemble, file: BinaryIO, resources: Resources) -> None:
    """Build the whole ONNX model in memory and write it.

    Raise ParameterError if the file would exceed 2 GiB, and ResourceError if building it would exceed `resources`.
    """
    metadata = model.metadata
    schema = metadata.schema
    if schema.categories:
        column_names = get_export_column_names(schema)
        graph = _OnnxGraphBuilder(column_names)
        input_matrix = _add_column_inputs(graph, schema, column_names)
    else:
        graph = _OnnxGraphBuilder(["X"])
        input_matrix = graph.add_input("X", TensorProto.DOUBLE, [schema.n_columns])
        input_matrix = _mask_missing_numbers(graph, input_matrix, schema)

    margins = _add_tree_ensemble(graph, input_matrix, model, resources)
    if metadata.params.is_regression:
        _add_regression_output(graph, margins, metadata)
    else:
        _add_classification_outputs(graph, margins, metadata)
    properties = {key: json.dumps(value) for key, value in build_export_metadata(metadata).items()}
    file.write(graph.build_model(properties).SerializeToString())


def _add_column_inputs(graph: _OnnxGraphBuilder, schema: Schema, column_names: list[str]) -> str:
    """Add one input per column, and return them as one float64 matrix, in which a category is its index."""
    column_axis = graph.add_constant([1])
    columns = []
    for column, name in enumerate(column_names):
        if column in schema.categories:
            values = _encode_categories(graph, graph.add_input(name, TensorProto.STRING), schema, column)
        else:
            values = _mask_missing_numbers(graph, graph.add_input(name, TensorProto.DOUBLE), schema)
        columns.append(graph.add_node("Unsqueeze", values, column_axis))
    return graph.add_node("Concat", *columns, axis=1)


def _mask_missing_numbers(graph: _OnnxGraphBuilder, values: str, schema: Schema) -> str:
    """Replace the numbers that the user declared missing by NaN."""
    for number in schema.na_numbers:
        is_missing = graph.add_node("Equal", values, graph.add_constant(number))
        values = graph.add_node("Where", is_missing, graph.add_constant(np.nan), values)
    return values


def _encode_categories(graph: _OnnxGraphBuilder, strings: str, schema: Schema, column: int) -> str:
    """Map text to its category's index, a missing value to NaN, and any other text to the number of categories."""
    categories = schema.categories[column]
    missing_values = dict.fromkeys(list_missing_value_strings(schema, categories), np.nan)
    mapping = map_column_category_aliases(schema, column) | missing_values
    indices = graph.add_node(
        "LabelEncoder",
        strings,
        domain=_ML_DOMAIN,
        keys_strings=list(mapping),
        values_floats=[float(index) for index in mapping.values()],
        default_float=float(len(categories)),
    )
    return graph.add_node("Cast", indices, to=TensorProto.DOUBLE)


def _add_tree_ensemble(graph: _OnnxGraphBuilder, input_matrix: str, model: TreeEnsemble, resources: Resources) -> str:
    """Return class fractions, target values or boosted scores. Of two classes, only the second is computed."""
    metadata = model.metadata
    is_binary = len(metadata.classes) == 2
    attribute_chunks = _build_ensemble_attributes(model, is_binary and not metadata.params.is_additive, resources)
    n_targets = 1 if is_binary else metadata.n_outputs
    margins = graph.add_node("TreeEnsemble", input_matrix, domain=_ML_DOMAIN, n_targets=n_targets)
    while attribute_chunks:  # popped, so that each array is freed as soon as it is converted
        name, chunks = attribute_chunks.popitem()
        graph.nodes[-1].attribute.append(_create_attribute(name, np.concatenate(chunks)))
    if not metadata.params.is_additive:
        margins = graph.add_node("Div", margins, graph.add_constant(float(len(model))))
    _, has_regression_leaves = metadata.leaf_format
    if has_regression_leaves:
        margins = graph.add_node("Add", margins, graph.add_constant(metadata.output_offsets))
    return margins


def _add_regression_output(graph: _OnnxGraphBuilder, predictions: str, metadata: TreeMetadata) -> None:
    if metadata.has_scalar_output:
        predictions = graph.add_node("Squeeze", predictions, graph.add_constant([1]))
        graph.add_output("prediction", predictions, np.dtype(float))
    else:
        graph.add_output("prediction", predictions, np.dtype(float), [metadata.n_outputs])


def _add_classification_outputs(graph: _OnnxGraphBuilder, margins: str, metadata: TreeMetadata) -> None:
    is_additive = metadata.params.is_additive
    if len(metadata.classes) == 2:
        if is_additive:  # the softmax of (0, score) is the logistic function
            first_class_margins = graph.add_node("Mul", graph.add_constant(0.0), margins)
        else:
            first_class_margins = graph.add_node("Sub", graph.add_constant(1.0), margins)
        margins = graph.add_node("Concat", first_class_margins, margins, axis=1)
    probabilities = graph.add_node("Softmax", margins, axis=1) if is_additive else margins
    classes = graph.add_constant(metadata.classes)
    class_indices = graph.add_node("ArgMax", probabilities, axis=1, keepdims=0)
    labels = graph.add_node("Gather", classes, class_indices)
    graph.add_output("label", labels, metadata.classes.dtype)
    graph.add_output("probabilities", probabilities, np.dtype(float), [metadata.n_outputs])


def _create_attribute(name: str, values: Array) -> onnx.AttributeProto:
    """Return a tensor attribute for float64 or uint8 `values`, and otherwise a list of integers."""
    if values.dtype in (np.float64, np.uint8):
        return helper.make_attribute(name, numpy_helper.from_array(values))
    # `make_attribute` would check the type of every element, as a Python integer.
    attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
    for start in range(0, len(values), _INTEGER_CHUNK_LENGTH):
        attribute.ints.extend(values[start : start + _INTEGER_CHUNK_LENGTH].astype(np.int64).tolist())
    return attribute


def _build_ensemble_attributes(
    model: TreeEnsemble, is_binary_forest: bool, resources: Resources
) -> dict[str, list[Array]]:
    """Return the attributes of the TreeEnsemble operator, each as one array per layer."""
    estimated_bytes = model.n_leaves * _MAX_LEAF_BYTES
    if is_binary_forest:  # about half of the leaves have only the first class, and are pruned
        estimated_bytes //= 2
    _check_file_size(model, estimated_bytes, resources)

    attribute_chunks: dict[str, list[Array]] = defaultdict(list)
    n_splits = n_leaves = n_membership_values = 0
    for tree_index in range(len(model)):
        tree = ExportTree.from_model(model, tree_index)
        for layer in _iter_layers(tree, is_binary_forest):
            attributes = _build_layer_attributes(tree, layer, n_splits, n_leaves)
            n_splits += len(attributes["nodes_modes"])
            n_leaves += len(attributes["leaf_weights"])
            n_membership_values += len(attributes["membership_values"])
            for name, values in attributes.items():
                attribute_chunks[name].append(values)
        _check_file_size(model, n_leaves * _MAX_LEAF_BYTES + 8 * n_membership_values, resources)
    if not n_membership_values:
        del attribute_chunks["membership_values"]
    return attribute_chunks


def _check_file_size(model: TreeEnsemble, file_bytes: int, resources: Resources) -> None:
    if file_bytes > MAX_TREE_BYTES:
        raise ParameterError(
            f"an ONNX file is limited to 2 GiB, and this model's {model.n_leaves:,} leaves need about "
            f"{format_bytes(file_bytes)} or more; export it to Treelite, or train with max_depth or min_samples_leaf"
        )
    check_export_memory(model, _MEMORY_PER_FILE_BYTE * file_bytes, resources, "ONNX")


def _iter_layers(tree: ExportTree, is_binary_forest: bool) -> Iterator[_TreeLayer]:
    if is_binary_forest:  # one layer, with the fraction of the second class
        fractions = tree.to_dense_leaf_values(2)[:, 1]
        yield _TreeLayer(fractions > 0, np.zeros(tree.n_leaves, np.int32), fractions)
        return
    value_counts = np.diff(tree.leaf_value_offsets)
    for layer_index in range(value_counts.max()):
        entries = tree.leaf_value_offsets[:-1] + layer_index
        yield _TreeLayer(
            has_value=value_counts > layer_index,
            output_indices=tree.output_indices.take(entries, mode="clip"),
            values=tree.leaf_values.take(entries, mode="clip"),
        )


def _build_layer_attributes(
    tree: ExportTree, layer: _TreeLayer, first_split_id: int, first_leaf_id: int
) -> dict[str, Array]:
    """Return one layer's entries in the operator's attributes. Split and leaf ids count through all layers.

    Only the root and the splits above a leaf with a value are kept. Every other branch ends in one final leaf, whose
    value is 0.
    """
    if tree.n_splits:
        conditions = tree.split_conditions
        children = tree.children
        is_kept = tree.sum_over_subtrees(layer.has_value) > 0
        is_kept[0] = True
    else:
        conditions = _PLACEHOLDER_SPLIT
        children = np.full((2, 1), ~0)
        is_kept = np.ones(1, bool)

    zero_leaf_id = first_leaf_id + np.count_nonzero(layer.has_value)
    leaf_ids = np.where(layer.has_value, first_leaf_id + layer.has_value.cumsum() - 1, zero_leaf_id)
    split_ids = first_split_id + is_kept.cumsum() - 1
    is_child_split = (children >= 0) & is_kept.take(children, mode="clip")
    child_ids = np.select(
        [is_child_split, children < 0],
        [split_ids.take(children, mode="clip"), leaf_ids.take(~children, mode="clip")],
        zero_leaf_id,
    ).astype(np.int32)

    # The true branch is the left child, except where a set lists the categories that go right.
    is_set_split = np.isnan(conditions.thresholds)
    is_swapped = is_set_split & ~conditions.categories_go_left
    true_ids, false_ids = np.where(is_swapped, child_ids[::-1], child_ids)
    is_true_leaf, is_false_leaf = ~np.where(is_swapped, is_child_split[::-1], is_child_split)
    modes = np.select([is_set_split, conditions.is_strict], [_BRANCH_MEMBER, _BRANCH_LT], _BRANCH_LEQ)
    return {
        "tree_roots": np.array([first_split_id]),
        "leaf_targetids": np.append(layer.output_indices[layer.has_value], 0).astype(np.int32),
        "leaf_weights": np.append(layer.values[layer.has_value], 0.0),
        "membership_values": _build_membership_values(conditions, is_kept),
        "nodes_featureids": conditions.columns[is_kept].astype(np.int32),
        "nodes_modes": modes[is_kept].astype(np.uint8),
        "nodes_splits": np.where(is_set_split, 0.0, conditions.thresholds)[is_kept],
        "nodes_missing_value_tracks_true": (conditions.missing_go_left ^ is_swapped)[is_kept],
        "nodes_truenodeids": true_ids[is_kept],
        "nodes_trueleafs": is_true_leaf[is_kept],
        "nodes_falsenodeids": false_ids[is_kept],
        "nodes_falseleafs": is_false_leaf[is_kept],
    }


def _build_membership_values(conditions: SplitConditions, is_kept: Array) -> Array:
    """Concatenate the category sets of the splits for which `is_kept` is True, each followed by the terminator."""
    set_sizes = np.diff(conditions.category_offsets)
    category_indices = conditions.category_indices[np.repeat(is_kept, set_sizes)].astype(float)
    set_ends = set_sizes[is_kept & np.isnan(conditions.thresholds)].cumsum()
    return np.insert(category_indices, set_ends.repeat(len(_SET_TERMINATOR)), np.tile(_SET_TERMINATOR, len(set_ends)))
