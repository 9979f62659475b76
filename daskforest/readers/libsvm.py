"""Read LIBSVM files, in which each line holds a label followed by `index:value` pairs.

Each file is parsed once, into staged sparse chunks that keep the file's own column indices. Whether those count from 0
or from 1 (`first_index`) is known only after all files are parsed, so columns are renumbered when a chunk is read.
"""

import codecs
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from daskforest.core.errors import DataError
from daskforest.core.filesystem import open_decompressed
from daskforest.core.paths import Location
from daskforest.core.schema import ParseOptions, Schema
from daskforest.readers.in_memory import MAX_COLUMNS
from daskforest.readers.staged import ColumnWriter, StagedChunk, StagedTable, write_matrix
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import create_task

_MIN_BLOCK_BYTES = 2**18
_MAX_BLOCK_BYTES = 2**23
_BLOCK_COPIES = 48  # the memory that parsing needs, as a multiple of the block size
_DETECTION_BYTES = 2**16
_FILE_NAME = re.compile(r".*\.(svm|libsvm|svmlight)(\.\w+)?", re.IGNORECASE)
# An optional byte order mark and comment lines, then a label, an optional query ID and one `index:value` pair.
_FIRST_ROW = re.compile(rb"(\xef\xbb\xbf)?(\s*#[^\n]*\n)*\s*[-+\d.eE]+(\s+qid:\d+)?\s+\d+:[-+\w.]+\s")


class _ParsedLibsvmFile(NamedTuple):
    feature_chunks: list[StagedChunk]
    label_chunks: list[StagedChunk]
    min_index: int  # MAX_COLUMNS if the file has no `index:value` pair
    max_index: int  # -1 if the file has no `index:value` pair


def is_libsvm(path: Location) -> bool:
    """Return whether the name or the first row of a file identifies it as LIBSVM."""
    try:
        with open_decompressed(path, readahead_bytes=0) as stream:
            return bool(_FILE_NAME.fullmatch(path.name) or _FIRST_ROW.match(stream.read(_DETECTION_BYTES)))
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read {path}: {error}") from error


class _LibsvmTable(StagedTable):
    def _load_sparse_matrix(self, file: BinaryIO) -> scipy.sparse.csr_array:
        """Renumber the columns from 0, and drop those that the model does not have."""
        matrix = super()._load_sparse_matrix(file)
        start = self.parse_options.first_index or 0
        stop = start + self.n_columns
        matrix.resize(matrix.shape[0], max(stop, matrix.shape[1]))
        return matrix[:, start:stop]


def open_libsvm(
    paths: Sequence[Location],
    schema: Schema | None,
    first_index: int | None,
    runner: Runner,
    scratch_directory: Location,
) -> tuple[StagedTable, StagedTable]:
    """Stage the files, and return the tables of the features and of the labels. Infer `first_index` if it is None."""
    runner, block_bytes = runner.plan_block_size(_BLOCK_COPIES, _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES)
    tasks = [
        create_task(_parse_file, path=path, block_bytes=block_bytes, scratch_directory=scratch_directory)
        for path in paths
    ]
    files = dict(zip(paths, runner.run_tasks(tasks, "Reading LIBSVM"), strict=True))
    if schema is None and not any(file.label_chunks for file in files.values()):
        raise DataError(f"{paths[0]} is empty: it has no rows")
    min_index = min(file.min_index for file in files.values())
    max_index = max(file.max_index for file in files.values())
    if first_index is None:
        first_index = _infer_first_index(min_index, max_index, schema)
    if min_index < first_index:
        raise DataError("this LIBSVM data uses the index 0, but its columns should count from 1; set --first-index")
    n_columns = max(max_index + 1 - first_index, 0) if schema is None else schema.n_columns

    feature_table = _create_table(_LibsvmTable, {path: file.feature_chunks for path, file in files.items()}, n_columns)
    feature_table.parse_options = ParseOptions(first_index=first_index)
    feature_table.parsing_bytes = min(len(paths), runner.resources.n_threads) * _BLOCK_COPIES * block_bytes
    label_table = _create_table(StagedTable, {path: file.label_chunks for path, file in files.items()}, 1)
    return feature_table, label_table


def _create_table(
    table_class: type[StagedTable], chunks_by_path: Mapping[Location, list[StagedChunk]], n_columns: int
) -> StagedTable:
    chunks = [chunk for file_chunks in chunks_by_path.values() for chunk in file_chunks]
    input_paths = [path for path, file_chunks in chunks_by_path.items() for _ in file_chunks]
    return table_class(chunks, input_paths, None, [pa.float64()], n_columns)


def _infer_first_index(min_index: int, max_index: int, schema: Schema | None) -> int:
    if schema is not None and schema.parse_options.first_index is not None:
        return schema.parse_options.first_index
    if schema is not None and min_index > 0 and 0 <= max_index < schema.n_columns:
        raise DataError(
            f"cannot infer whether this LIBSVM data counts its columns from 0 or 1: it uses the indices {min_index} to "
            f"{max_index}, and the model has {schema.n_columns} columns; set --first-index"
        )
    return min(min_index, 1)


def _parse_file(path: Location, block_bytes: int, scratch_directory: Location) -> _ParsedLibsvmFile:
    from sklearn.datasets import load_svmlight_file  # slow to import

    feature_chunks = []
    label_writer = ColumnWriter(scratch_directory)
    min_index = MAX_COLUMNS
    max_index = -1
    try:
        for block in _read_line_blocks(path, block_bytes):
            matrix, y = load_svmlight_file(io.BytesIO(block), zero_based=True)
            if matrix.shape[1] > MAX_COLUMNS:
                raise ValueError(f"the index {matrix.shape[1] - 1:,} exceeds the limit of {MAX_COLUMNS:,} columns")
            if len(y) == 0:
                continue
            feature_chunks.append(write_matrix(scipy.sparse.csr_array(matrix), scratch_directory))
            has_integer_labels = (np.abs(y) < 2**53).all() and (y % 1 == 0).all()
            label_writer.write({0: y.astype(np.int64) if has_integer_labels else y})
            min_index = int(matrix.indices.min(initial=min_index))
            max_index = int(matrix.indices.max(initial=max_index))
    except (ValueError, OverflowError, OSError, pa.ArrowException) as error:
        raise DataError(
            f"cannot read {path} as LIBSVM, after its first {label_writer.n_rows:,} rows: {error}"
        ) from error
    finally:
        label_writer.close()
    return _ParsedLibsvmFile(feature_chunks, label_writer.chunks, min_index, max_index)


def _read_line_blocks(path: Location, block_bytes: int) -> Iterator[bytes]:
    """Yield a file in blocks of about `block_bytes` that end at line breaks."""
    with open_decompressed(path) as stream:
        partial_line = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while block := stream.read(block_bytes):
            complete_lines, _, partial_line = (partial_line + block).replace(b"\r", b"\n").rpartition(b"\n")
            yield complete_lines
        yield partial_line
