"""Extend an earlier model's bins to the rows of a warm start, and translate its trees to the extended bins.

Every earlier edge and category is kept, so the translated trees predict exactly as they did.

An *edge table* is float64[3, n_edges]: the column index, value and residual of each bin edge of a schema, sorted in
that order. A categorical feature's last bin is its *pooled bin*, for all categories that have no bin of their own.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from daskforest.core.dtypes import (
    BITSET_WORD_BITS,
    CATEGORICAL,
    MAX_BINS,
    MISSING_RIGHT,
    PAYLOAD_SHIFT,
    Array,
    Tree,
    allocate_tree,
)
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.letter_case import match_case_variants
from daskforest.core.schema import ColumnType, Schema
from daskforest.model.tree_ensemble import TreeEnsemble


def extend_schema(earlier: Schema, current: Schema) -> Schema:
    """Return `earlier` plus the features, edges and categories of `current`, which is the schema of the new rows."""
    feature_columns = np.union1d(earlier.feature_columns, current.feature_columns)
    added_edges = _build_edge_table(current)[:, ~_find_redundant_edges(earlier, current)]
    edge_table, _ = _merge_edge_tables(_build_edge_table(earlier), added_edges)
    edge_columns, edge_values, edge_residuals = edge_table
    categories = {}
    category_aliases = {}
    for column in earlier.categories:
        categories[column], aliases = _extend_categories(earlier, current, column)
        if aliases:
            category_aliases[column] = aliases
    extended = replace(
        earlier,
        feature_columns=feature_columns,
        bin_edges=edge_values.copy(),
        edge_offsets=np.append(np.searchsorted(edge_columns, feature_columns), len(edge_values)).astype(np.int64),
        edge_residuals=edge_residuals.copy() if edge_residuals.any() else np.empty(0),
        categories=categories,
        text_formats=replace(earlier.text_formats, category_aliases=category_aliases),
        pooled_columns=tuple(sorted({*earlier.pooled_columns, *current.pooled_columns})),
    )
    if extended.max_n_bins > MAX_BINS + 1:
        column_name = extended.get_column_name(int(feature_columns[extended.n_bins.argmax()]))
        raise DataError(
            f"warm_start would give column {column_name!r} more than {MAX_BINS:,} bins or categories; "
            "fit a new model with warm_start=False"
        )
    return extended


def _extend_categories(earlier: Schema, current: Schema, column: int) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return a column's categories, with the new ones last, and its map from alias to category.

    A spelling of an earlier category in another letter case becomes an alias, unless the new rows have both spellings.
    """
    earlier_names = set(earlier.categories[column])
    current_names = set(current.categories[column])
    case_variants = match_case_variants(current_names, list(earlier.categories[column]))
    aliases = {name: category for name, category in case_variants.items() if category not in current_names}
    aliases.update(earlier.text_formats.category_aliases.get(column, {}))
    added = tuple(name for name in current.categories[column] if name not in earlier_names and name not in aliases)
    for name, category in current.text_formats.category_aliases.get(column, {}).items():
        if name not in earlier_names:
            aliases.setdefault(name, aliases.get(category, category))
    return earlier.categories[column] + added, aliases


def _build_edge_table(schema: Schema) -> Array:
    columns = np.repeat(schema.feature_columns, np.diff(schema.edge_offsets))
    residuals = schema.edge_residuals if len(schema.edge_residuals) else np.zeros(len(schema.bin_edges))
    return np.array([columns, schema.bin_edges, residuals])


def _merge_edge_tables(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the sorted union of two edge tables, and the index in it of each edge of `first`."""
    edges = np.concatenate([first, second], axis=1)
    sort_order = np.lexsort(edges[::-1])
    edges = edges[:, sort_order]
    is_first_occurrence = np.ones(len(sort_order), bool)
    is_first_occurrence[1:] = (edges[:, 1:] != edges[:, :-1]).any(axis=0)
    merged_indices = np.empty_like(sort_order)
    merged_indices[sort_order] = np.cumsum(is_first_occurrence) - 1
    return edges[:, is_first_occurrence], merged_indices[: first.shape[1]]


def _find_redundant_edges(earlier: Schema, current: Schema) -> Array:
    """Return a mask of the edges of `current` that have an earlier edge within half a bin width.

    Omitting these bounds the number of bins when many batches come from one distribution. A column with a bin for each
    of its values has no redundant edges.
    """
    is_redundant = np.zeros(len(current.bin_edges), bool)
    has_max_bins = np.diff(current.edge_offsets) >= max(current.max_bins - 1, 2)
    for feature in np.flatnonzero(has_max_bins).tolist():
        earlier_feature = earlier.get_feature_index(int(current.feature_columns[feature]))
        if earlier_feature is None:
            continue
        earlier_edges = earlier.bin_edges[_get_edge_range(earlier, earlier_feature)]
        edge_range = _get_edge_range(current, feature)
        edges = current.bin_edges[edge_range]
        with np.errstate(over="ignore", invalid="ignore"):  # edges can be very large or infinite
            bin_widths = np.pad(np.diff(edges), 1, mode="edge")
            tolerances = np.minimum(bin_widths[:-1], bin_widths[1:]) / 2
            starts = np.searchsorted(earlier_edges, edges - tolerances, side="right")
            stops = np.searchsorted(earlier_edges, edges + tolerances, side="left")
        is_redundant[edge_range] = starts < stops
    return is_redundant


def _get_edge_range(schema: Schema, feature: int) -> slice:
    return slice(schema.edge_offsets[feature], schema.edge_offsets[feature + 1])


def translate_ensemble(earlier: TreeEnsemble, schema: Schema) -> TreeEnsemble:
    """Return the earlier trees with the bin indices of `schema`.

    Raise ParameterError unless `schema` has the same target and all of the earlier features, edges and categories.
    """
    if schema.has_same_bins(earlier.metadata.schema):
        return earlier
    return _TranslatedEnsemble(earlier, schema)


class _TranslatedEnsemble(TreeEnsemble):
    """Translates each tree when `iter_fragments` reads it, so a stored ensemble is never loaded as a whole."""

    def __init__(self, earlier: TreeEnsemble, schema: Schema) -> None:
        metadata = replace(earlier.metadata, schema=schema)
        super().__init__(metadata, allocate_tree(0, 0, 0, 0), earlier.tree_offsets, earlier.artifacts)
        self._earlier = earlier
        old_schema = earlier.metadata.schema
        # The index in `schema` of each earlier edge and of each earlier feature.
        all_edges, self._edge_indices = _merge_edge_tables(_build_edge_table(old_schema), _build_edge_table(schema))
        self._feature_indices = np.searchsorted(schema.feature_columns, old_schema.feature_columns)

        has_all_edges = all_edges.shape[1] == len(schema.bin_edges)
        has_all_features = np.isin(old_schema.feature_columns, schema.feature_columns).all()
        schema_without_additions = replace(
            schema,
            feature_columns=old_schema.feature_columns,
            bin_edges=old_schema.bin_edges,
            categories={
                column: names[: len(old_schema.categories.get(column, ()))]
                for column, names in schema.categories.items()
            },
        )
        if not (has_all_edges and has_all_features and schema_without_additions.has_same_bins(old_schema)):
            raise ParameterError(
                "warm_start needs a store with the bins and classes of the earlier fit; pass the table itself as X"
            )

    def fingerprint(self) -> str:
        return self._earlier.fingerprint()

    def iter_fragments(self, tree_index: int) -> Iterator[Tree]:
        return map(self._translate_fragment, self._earlier.iter_fragments(tree_index))

    def _translate_fragment(self, fragment: Tree) -> Tree:
        """Translate each split's feature and payload. The payload is a threshold bin, or the offset of a bit set."""
        old_schema = self._earlier.metadata.schema
        new_schema = self.metadata.schema
        old_features = fragment.splits["feature"]
        new_features = self._feature_indices[old_features]
        old_last_bins = old_schema.n_bins[old_features] - 1
        new_last_bins = new_schema.n_bins[new_features] - 1
        rules = fragment.splits["rule"]
        payloads = (rules >> PAYLOAD_SHIFT).astype(np.int64)

        # Other thresholds are unchanged: 0 is below all values, and added categories come after the earlier ones.
        has_bitset = rules & CATEGORICAL != 0
        isolates_missing = ~has_bitset & (payloads >= old_last_bins)  # the threshold is above all values
        is_numeric = old_schema.column_types[old_schema.feature_columns[old_features]] != ColumnType.CATEGORY
        has_edge = is_numeric & (payloads > 0) & ~isolates_missing  # threshold bin b has the feature's edge b - 1

        old_edge_indices = old_schema.edge_offsets[old_features[has_edge]] + payloads[has_edge] - 1
        payloads[has_edge] = self._edge_indices[old_edge_indices] - new_schema.edge_offsets[new_features[has_edge]] + 1
        payloads[isolates_missing] = new_last_bins[isolates_missing]
        payloads[has_bitset], category_sets = _extend_bitsets(
            fragment.category_sets, payloads[has_bitset], old_last_bins[has_bitset], new_last_bins[has_bitset]
        )
        splits = fragment.splits.copy()
        splits["feature"] = new_features
        splits["rule"] = (payloads << PAYLOAD_SHIFT) | (rules & (CATEGORICAL | MISSING_RIGHT))
        return fragment._replace(splits=splits, category_sets=category_sets)


def _extend_bitsets(
    old_words: Array, old_offsets: Array, old_pooled_bins: Array, new_pooled_bins: Array
) -> tuple[Array, Array]:
    """Return the offsets and uint32 words of longer bit sets, in which each added bin has the old pooled bin's bit.

    Bit set i starts at `old_words[old_offsets[i]]`, and is extended to the bin `new_pooled_bins[i]`.
    """
    word_counts = new_pooled_bins // BITSET_WORD_BITS + 1
    new_offsets = np.cumsum(word_counts) - word_counts
    # The following arrays have an entry for each new word.
    word_indices = np.arange(word_counts.sum()) - np.repeat(new_offsets, word_counts)  # within its bit set
    old_starts = np.repeat(old_offsets, word_counts)
    pooled_bins = np.repeat(old_pooled_bins, word_counts)
    last_old_word_indices = pooled_bins // BITSET_WORD_BITS
    pooled_bits = (old_words[old_starts + last_old_word_indices] >> (pooled_bins % BITSET_WORD_BITS)) & 1
    fill_words = -pooled_bits  # all ones or all zeros
    n_copied_bits = np.clip(pooled_bins - word_indices * BITSET_WORD_BITS, 0, BITSET_WORD_BITS)
    copy_masks = (1 << n_copied_bits) - 1
    copied_words = old_words[old_starts + np.minimum(word_indices, last_old_word_indices)]
    new_words = (copied_words & copy_masks) | (fill_words & ~copy_masks)
    return new_offsets, new_words.astype(np.uint32)
