"""Write PMML 4.4 as a stream of text, so that only one tree is in memory at a time.

An evaluator takes the first child whose predicate is true. At each split, the first child is the one that missing
values do not take, and it has the predicate. The second child has `<True/>`. A predicate on a missing value counts as
false, so no evaluator needs a missing-value strategy.

A categorical or boolean column is input as text. A derived field, its *index field*, maps that to a category index,
and the predicates test the index.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import BinaryIO, NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.schema import ColumnType
from daskforest.core.version import VERSION
from daskforest.export.columns import (
    get_export_column_names,
    list_missing_value_strings,
    map_category_aliases,
    map_column_category_aliases,
    reserve_unique_name,
)
from daskforest.export.trees import ExportTree, check_export_memory
from daskforest.model.nodes import SplitConditions
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.resources import Resources

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_DOUBLE_TYPE = 'optype="continuous" dataType="double"'
_STRING_TYPE = 'optype="categorical" dataType="string"'
_DATA_TYPE_BY_DTYPE_KIND = {"b": "boolean", "i": "integer", "u": "integer", "f": "double"}

# A boolean is input as text because, in a numeric field, an evaluator may read true as 0.
_BOOLEAN_ALIASES = map_category_aliases(["false", "true"]) | map_category_aliases(["0", "1"])


class _LeafMarkup(NamedTuple):
    """The parts of a leaf's <Node> element, except its predicate."""

    attributes: str
    score_distributions: str


def write_model(model: TreeEnsemble, file: BinaryIO, resources: Resources) -> None:
    """Write `model` as UTF-8. Raise ParameterError if it has several targets, or text that XML cannot contain."""
    metadata = model.metadata
    if metadata.params.is_regression and not metadata.has_scalar_output:
        raise ParameterError(
            f"a PMML tree predicts one target, and this model has {metadata.n_outputs}; export it to ONNX or Treelite"
        )
    check_export_memory(model, 0, resources, "PMML")
    for text in _PmmlGenerator(model).generate_document():
        file.write(text.encode())


def _check_xml_text(text: str) -> None:
    if _INVALID_XML_CHARACTER.search(text):
        raise ParameterError(f"PMML is XML, which cannot contain the control character in {text!r}")


def _quote_attribute(text: str) -> str:
    _check_xml_text(text)
    return quoteattr(text)


def _format_target_type(classes: Array) -> str:
    """Return the attributes `optype` and `dataType` of the target field. `classes` is empty for a regression."""
    if not len(classes):
        return _DOUBLE_TYPE
    data_type = _DATA_TYPE_BY_DTYPE_KIND.get(classes.dtype.kind, "string")
    if data_type == "integer":
        max_magnitude = max(abs(label) for label in classes.tolist())
        if max_magnitude > 2**53:  # not exact as a double
            data_type = "string"
        elif max_magnitude >= 2**31:  # JPMML's integers have 32 bits
            data_type = "double"
    return f'optype="categorical" dataType="{data_type}"'


class _PmmlGenerator:
    """Generates the document once. Field names and class values are stored with quotes, ready to be attributes."""

    def __init__(self, model: TreeEnsemble) -> None:
        self._model = model
        self._metadata = model.metadata
        schema = model.metadata.schema
        column_names = get_export_column_names(schema)
        self._used_names = set(column_names)
        self._target_field = self._reserve_field_name(schema.target.names[0] if schema.target.names else "y")
        self._target_type = _format_target_type(self._metadata.classes)
        self._input_fields = [_quote_attribute(name) for name in column_names]

        self._aliases_by_column = {column: map_column_category_aliases(schema, column) for column in schema.categories}
        for column in np.flatnonzero(schema.column_types == ColumnType.BOOLEAN).tolist():
            self._aliases_by_column[column] = _BOOLEAN_ALIASES
        self._predicate_fields = self._input_fields.copy()  # by column: the index field if it has one
        for column in self._aliases_by_column:
            self._predicate_fields[column] = self._reserve_field_name(f"position({column_names[column]})")

        self._class_names = [
            str(label).lower() if isinstance(label, bool) else str(label) for label in self._metadata.classes.tolist()
        ]
        self._class_values = [_quote_attribute(name) for name in self._class_names]

    def generate_document(self) -> Iterator[str]:
        yield '<?xml version="1.0" encoding="UTF-8"?>\n<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4">\n'
        yield f'<Header><Application name="daskforest" version="{VERSION}"/></Header>\n'
        yield from self._generate_data_dictionary()
        yield "<TransformationDictionary>\n"
        for column, aliases in self._aliases_by_column.items():
            yield from self._generate_index_field(column, aliases)
        yield "</TransformationDictionary>\n"
        if len(self._class_values) == 1:
            yield from self._generate_constant_model()
        else:
            yield from self._generate_ensemble()
        yield "</PMML>\n"

    def _reserve_field_name(self, name: str) -> str:
        return _quote_attribute(reserve_unique_name(name, self._used_names))

    def _generate_data_dictionary(self) -> Iterator[str]:
        """No category is declared as a valid value, because an unseen category would then be invalid."""
        schema = self._metadata.schema
        yield "<DataDictionary>\n"
        for column, field in enumerate(self._input_fields):
            if column in self._aliases_by_column:
                field_type = _STRING_TYPE
                missing_markers = list_missing_value_strings(schema, schema.categories.get(column, ()))
            else:
                field_type = _DOUBLE_TYPE
                missing_markers = ["NaN", *map(repr, schema.na_numbers)]
            values = "".join(f'<Value value={quoteattr(marker)} property="missing"/>' for marker in missing_markers)
            yield f"<DataField name={field} {field_type}>{values}</DataField>\n"
        values = "".join(f"<Value value={class_value}/>" for class_value in self._class_values)
        yield f"<DataField name={self._target_field} {self._target_type}>{values}</DataField>\n"
        yield "</DataDictionary>\n"

    def _generate_index_field(self, column: int, aliases: dict[str, int]) -> Iterator[str]:
        unseen_category_index = len(set(aliases.values()))
        yield f'<DerivedField name={self._predicate_fields[column]} optype="continuous" dataType="integer">\n'
        yield f'<MapValues outputColumn="position" dataType="integer" defaultValue="{unseen_category_index}">\n'
        yield f'<FieldColumnPair field={self._input_fields[column]} column="level"/>\n<InlineTable>\n'
        for alias, category_index in aliases.items():
            _check_xml_text(alias)
            text = escape(alias, {"\r": "&#13;"})  # a parser would convert a literal carriage return to a line feed
            yield f"<row><level>{text}</level><position>{category_index}</position></row>\n"
        yield "</InlineTable>\n</MapValues>\n</DerivedField>\n"

    def _generate_constant_model(self) -> Iterator[str]:
        """JPMML rejects an ensemble or a regression model that has only one class."""
        [value] = self._class_values
        yield '<TreeModel functionName="classification">\n'
        yield self._format_mining_schema(self._input_fields, has_target=True)
        yield from self._generate_outputs()
        yield f'<Node score={value}><True/><ScoreDistribution value={value} recordCount="1"/></Node>\n</TreeModel>\n'

    def _generate_ensemble(self) -> Iterator[str]:
        params = self._metadata.params
        tree_indices = range(len(self._model))
        algorithm_name = "gradientBoosting" if params.is_additive else "randomForest"
        yield f'<MiningModel functionName="{params.task}" algorithmName="{algorithm_name}">\n'
        yield self._format_mining_schema(self._input_fields, has_target=True)
        if not params.is_additive:
            yield from self._generate_outputs()
            yield from self._generate_trees(tree_indices, "average")
        elif params.is_regression:
            offset = self._metadata.output_offsets.item()
            yield from self._generate_outputs()
            yield f'<Targets><Target field={self._target_field} rescaleConstant="{offset!r}"/></Targets>\n'
            yield from self._generate_trees(tree_indices, "sum")
        else:
            yield from self._generate_model_chain()
        yield "</MiningModel>\n"

    def _generate_model_chain(self) -> Iterator[str]:
        """Write a boosted classifier: a sum of trees for each score, then a softmax regression on those sums."""
        n_scores = self._metadata.n_raw_outputs
        sum_fields = [self._reserve_field_name(f"sum_{score_index}") for score_index in range(n_scores)]
        yield '<Segmentation multipleModelMethod="modelChain">\n'
        for score_index, field in enumerate(sum_fields):
            yield f'<Segment id={field}><True/>\n<MiningModel functionName="regression">\n'
            yield self._format_mining_schema(self._input_fields, has_target=False)
            output_field = f'<OutputField name={field} {_DOUBLE_TYPE} feature="predictedValue" isFinalResult="false"/>'
            yield f"<Output>{output_field}</Output>\n"
            yield from self._generate_trees(range(score_index, len(self._model), n_scores), "sum")
            yield "</MiningModel>\n</Segment>\n"

        yield '<Segment id="link"><True/>\n'
        yield '<RegressionModel functionName="classification" normalizationMethod="softmax">\n'
        yield self._format_mining_schema(sum_fields, has_target=True)
        # In the outer model, JPMML would find no probability for a label that is not a string.
        yield from self._generate_outputs()
        if n_scores < len(self._class_values):  # the softmax of (0, score) is the logistic function
            yield f'<RegressionTable intercept="0.0" targetCategory={self._class_values[0]}/>\n'
        offsets = self._metadata.output_offsets.tolist()
        for field, offset, class_value in zip(sum_fields, offsets, self._class_values[-n_scores:], strict=True):
            yield f'<RegressionTable intercept="{offset!r}" targetCategory={class_value}>'
            yield f'<NumericPredictor name={field} coefficient="1.0"/></RegressionTable>\n'
        yield "</RegressionModel>\n</Segment>\n</Segmentation>\n"

    def _format_mining_schema(self, fields: Iterable[str], has_target: bool) -> str:
        target = f'<MiningField name={self._target_field} usageType="target"/>' if has_target else ""
        inputs = "".join(f"<MiningField name={field}/>" for field in fields)
        return f"<MiningSchema>{target}{inputs}</MiningSchema>\n"

    def _generate_outputs(self) -> Iterator[str]:
        field = self._reserve_field_name("prediction")
        yield f'<Output>\n<OutputField name={field} {self._target_type} feature="predictedValue"/>\n'
        for class_name, class_value in zip(self._class_names, self._class_values, strict=True):
            field = self._reserve_field_name(f"proba_{class_name}")
            yield f'<OutputField name={field} {_DOUBLE_TYPE} feature="probability" value={class_value}/>\n'
        yield "</Output>\n"

    def _generate_trees(self, tree_indices: range, aggregation_method: str) -> Iterator[str]:
        params = self._metadata.params
        function_name = "regression" if params.is_additive else params.task
        yield f'<Segmentation multipleModelMethod="{aggregation_method}">\n'
        for tree_index in tree_indices:
            tree = ExportTree.from_model(self._model, tree_index)
            used_fields = [self._input_fields[column] for column in np.unique(tree.split_conditions.columns)]
            yield f'<Segment id="{tree_index + 1}"><True/>\n<TreeModel functionName="{function_name}">\n'
            yield self._format_mining_schema(used_fields, has_target=not params.is_additive)
            yield from self._generate_nodes(tree)
            yield "</TreeModel>\n</Segment>\n"
        yield "</Segmentation>\n"

    def _generate_nodes(self, tree: ExportTree) -> Iterator[str]:
        """Write nested <Node> elements. The stack is explicit because a tree can exceed Python's recursion limit."""
        children = tree.children.T.tolist()
        missing_go_left = tree.split_conditions.missing_go_left.tolist()
        predicates = list(self._generate_predicates(tree.split_conditions))
        leaves = self._format_leaves(tree)
        root = 0 if tree.n_splits else ~0
        stack: list[tuple[int, str] | None] = [(root, "<True/>")]  # a node reference and its predicate, or an end tag
        while stack:
            entry = stack.pop()
            if entry is None:
                yield "</Node>\n"
                continue
            node, predicate = entry
            if node < 0:
                leaf = leaves[~node]
                yield f"<Node {leaf.attributes}>{predicate}{leaf.score_distributions}</Node>\n"
                continue
            yield f"<Node>{predicate}\n"
            first_child, second_child = children[node]
            if missing_go_left[node]:
                first_child, second_child = second_child, first_child
            stack += [None, (second_child, "<True/>"), (first_child, predicates[node])]

    def _generate_predicates(self, conditions: SplitConditions) -> Iterator[str]:
        """Yield, for each split, the predicate of the child that missing values do not take."""
        splits = zip(
            conditions.columns.tolist(),
            conditions.thresholds.tolist(),
            conditions.is_strict.tolist(),
            conditions.missing_go_left.tolist(),
            strict=True,
        )
        for split_index, (column, threshold, is_strict, selects_right) in enumerate(splits):
            field = self._predicate_fields[column]
            if math.isnan(threshold):
                operator = "isNotIn" if selects_right == conditions.categories_go_left[split_index] else "isIn"
                indices = conditions.get_category_indices(split_index)
                array = f'<Array type="int" n="{len(indices)}">{" ".join(map(str, indices))}</Array>'
                yield f'<SimpleSetPredicate field={field} booleanOperator="{operator}">{array}</SimpleSetPredicate>'
            elif is_strict or threshold == math.inf:  # every present value goes right if is_strict, and otherwise left
                if selects_right == is_strict:
                    yield f'<SimplePredicate field={field} operator="isNotMissing"/>'
                else:
                    yield "<False/>"
            elif threshold == -math.inf:  # evaluators disagree on how to write infinity
                operator = "greaterOrEqual" if selects_right else "lessThan"
                yield f'<SimplePredicate field={field} operator="{operator}" value="{-sys.float_info.max!r}"/>'
            else:
                operator = "greaterThan" if selects_right else "lessOrEqual"
                value = math.floor(threshold) if column in self._aliases_by_column else threshold
                yield f'<SimplePredicate field={field} operator="{operator}" value="{value!r}"/>'

    def _format_leaves(self, tree: ExportTree) -> list[_LeafMarkup]:
        n_leaf_outputs, has_regression_leaves = self._metadata.leaf_format
        leaf_values = tree.to_dense_leaf_values(n_leaf_outputs)
        weights = tree.leaf_weights.tolist()
        if has_regression_leaves:
            if not self._metadata.params.is_additive:  # a sum of trees adds its offset once, at the end
                leaf_values = leaf_values + self._metadata.output_offsets
            return [
                _LeafMarkup(f'score="{score!r}" recordCount="{weight!r}"', "")
                for score, weight in zip(leaf_values.reshape(-1).tolist(), weights, strict=True)
            ]

        @cache  # most leaves of a deep tree are duplicates
        def format_class_leaf(class_index: int, weight: float, class_weights: tuple[float, ...]) -> _LeafMarkup:
            score_distributions = "".join(  # evaluators need every class listed, even one with no records
                f'<ScoreDistribution value={class_value} recordCount="{class_weight!r}"/>'
                for class_value, class_weight in zip(self._class_values, class_weights, strict=True)
            )
            return _LeafMarkup(f'score={self._class_values[class_index]} recordCount="{weight!r}"', score_distributions)

        class_indices = leaf_values.argmax(axis=1).tolist()
        class_weights_by_leaf = (leaf_values * tree.leaf_weights[:, None]).tolist()
        return [
            format_class_leaf(class_index, weight, tuple(class_weights))
            for class_index, weight, class_weights in zip(class_indices, weights, class_weights_by_leaf, strict=True)
        ]
