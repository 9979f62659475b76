"""Count the categories of a categorical column, and select those that get a separate bin.

The remaining categories are *pooled*: they all map to the column's last bin. An *alias* is a spelling of a category
that differs from it only in letter case, and maps to the same bin.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.core.batch import CategoricalColumn
from daskforest.core.dtypes import MAX_BINS, Array
from daskforest.core.letter_case import describe_aliases, find_aliases, fold_case, replace_aliases
from daskforest.core.params import BinningParams

logger = logging.getLogger(__name__)

_MAX_UINT8_CATEGORIES = 254  # 256 bins, except one for missing values and one for pooled categories

# In a column with more categories than that, or than `max_bins` allows, a category needs a minimum number of rows.
_MIN_CATEGORY_ROWS = 2  # so that all values of an ID column are pooled
_MIN_UINT16_CATEGORY_ROWS = 5  # for a category that is not among the _MAX_UINT8_CATEGORIES most frequent

# A tree's category sets take memory in proportion to rows times categories, so by default a smaller table keeps more.
_MAX_ROW_CATEGORY_PRODUCT = 2**32

_SORT_BY_NAME = [("folded_name", "ascending"), ("name", "ascending")]


class _CategoryCounter:
    """Row counts by category name, stored in arrays because `collections.Counter` takes five times the memory.

    `names` and `counts` are parallel lists of chunks. A name can occur in several chunks, until `compact_chunks`
    reduces them to one.
    """

    def __init__(self, counters: Sequence["_CategoryCounter"] = ()) -> None:
        self.names: list[pa.Array] = [pa.array([], pa.large_string())]
        self.counts: list[Array] = [np.empty(0)]
        for counter in counters:
            self.names += counter.names
            self.counts += counter.counts

    def __len__(self) -> int:
        """Return the number of entries in all chunks, including duplicate names."""
        return sum(map(len, self.counts))

    @property
    def n_compacted_names(self) -> int:
        """The number of distinct names at the last compaction."""
        return len(self.counts[0])

    def add_rows(self, names: pa.Array, indices: Array) -> None:
        """Count the rows `names[indices]`, except missing values."""
        counts = np.bincount(indices, minlength=len(names))
        is_present = (counts > 0) & names.is_valid().to_numpy(zero_copy_only=False)
        self.names.append(names.filter(is_present))
        self.counts.append(counts[is_present])
        # Compacting after each growth by half keeps the total cost linear.
        if len(self) > 3 * self.n_compacted_names // 2 + _MAX_UINT8_CATEGORIES:
            self.compact_chunks()

    def compact_chunks(self) -> None:
        """Replace all chunks with one that has distinct names."""
        encoded_names = pa.concat_arrays(self.names).dictionary_encode()
        dictionary = encoded_names.dictionary
        self.names = [dictionary.take(np.arange(len(dictionary)))]  # the copy has no unused buffer capacity
        self.counts = [np.bincount(encoded_names.indices.to_numpy(), np.concatenate(self.counts))]


class CategoryProfiler:
    """Count the categories of one column in one row range, both in all rows and in the sampled rows."""

    def __init__(self) -> None:
        self.full_counts: _CategoryCounter | None = _CategoryCounter()  # None once there are over MAX_BINS categories
        self.sample_counts = _CategoryCounter()

    @property
    def n_bytes(self) -> int:
        """The memory that the names and counts use."""
        counters = [counter for counter in (self.full_counts, self.sample_counts) if counter]
        return sum(array.nbytes for counter in counters for array in (*counter.names, *counter.counts))

    def add_batch(self, column: CategoricalColumn, sampled_rows: Array) -> None:
        """Count one batch of the column. `sampled_rows` are indices into the batch."""
        self.sample_counts.add_rows(column.names, column.indices[sampled_rows])
        if self.full_counts is not None:
            self.full_counts.add_rows(column.names, column.indices)
            if self.full_counts.n_compacted_names > MAX_BINS:
                self.full_counts = None


class ColumnCategories(NamedTuple):
    """The categories of one column that get a separate bin."""

    names: tuple[str, ...]  # sorted case-insensitively, so that letter case does not affect the trees
    is_pooled: bool  # whether the column has further categories
    aliases: dict[str, str]  # from each alias in the column to its entry in `names`


def select_categories(
    profilers: Sequence[CategoryProfiler], binning: BinningParams, column_description: str, is_case_sensitive: bool
) -> ColumnCategories:
    """Merge a column's profilers and select its categories, from the sample if it has over MAX_BINS of them."""
    counter = _CategoryCounter([profiler.full_counts for profiler in profilers if profiler.full_counts])
    counter.compact_chunks()
    is_complete = len(counter) <= MAX_BINS and all(profiler.full_counts is not None for profiler in profilers)
    if not is_complete:
        counter = _CategoryCounter([profiler.sample_counts for profiler in profilers])
        counter.compact_chunks()

    aliases = {} if is_case_sensitive else _find_case_aliases(counter)
    if aliases:
        logger.info("Merged categories of %s: %s", column_description, describe_aliases(aliases))
        counter.names = [replace_aliases(counter.names[0], aliases)]
        counter.compact_chunks()

    [names], [counts] = counter.names, counter.counts
    table = pa.table({"name": names, "folded_name": fold_case(names), "count": counts})
    if not is_complete or len(counter) > min(binning.max_categories, _MAX_UINT8_CATEGORIES):
        max_categories = binning.max_categories
        if is_complete and binning.max_bins is None:
            memory_bound = _MAX_ROW_CATEGORY_PRODUCT // int(counts.sum())
            max_categories = min(max(max_categories, memory_bound), MAX_BINS - 1)
        table = _filter_frequent_categories(table, max_categories)

    selected_names = tuple(table.sort_by(_SORT_BY_NAME)["name"].to_pylist())
    selected_name_set = set(selected_names)
    selected_aliases = {alias: name for alias, name in aliases.items() if name in selected_name_set}
    is_pooled = not is_complete or len(selected_names) < len(counter)
    return ColumnCategories(selected_names, is_pooled, selected_aliases)


def _filter_frequent_categories(table: pa.Table, max_categories: int) -> pa.Table:
    """Keep the `max_categories` most frequent categories, except those with too few rows."""
    table = table.sort_by([("count", "descending"), *_SORT_BY_NAME])[:max_categories]
    min_rows = np.where(np.arange(len(table)) < _MAX_UINT8_CATEGORIES, _MIN_CATEGORY_ROWS, _MIN_UINT16_CATEGORY_ROWS)
    return table.filter(table["count"].to_numpy() >= min_rows)


def _find_case_aliases(counter: _CategoryCounter) -> dict[str, str]:
    """Return the aliases among the names of a compacted counter."""
    [names], [counts] = counter.names, counter.counts
    folded_indices = fold_case(names).dictionary_encode().indices.to_numpy()
    has_case_variant = np.bincount(folded_indices)[folded_indices] > 1
    # With few categories, all are passed, because the full set shows whether "Y" and "y" belong to a yes/no column.
    is_selected = has_case_variant | (has_case_variant.any() and len(names) <= _MAX_UINT8_CATEGORIES)
    counts_by_name = dict(zip(names.filter(is_selected).to_pylist(), counts[is_selected].tolist(), strict=True))
    return find_aliases(counts_by_name)
