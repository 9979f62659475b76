"""Infer the dialect of a CSV file: its encoding, delimiter, escape character, header row and decimal mark.

Inference reads only the *head* of the file, its first HEAD_BYTES. A *title* is any line above the header.
"""

import csv
import io
import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.errors import DataError
from daskforest.core.filesystem import open_decompressed
from daskforest.core.parsing import DECIMAL_MARKS
from daskforest.core.paths import Location
from daskforest.readers.columns import MISSING_MARKERS
from daskforest.readers.file_options import FileOptions
from daskforest.readers.selection import normalize_name
from daskforest.readers.text_numbers import NumberMatches, match_number
from daskforest.readers.text_patterns import PatternIndex
from daskforest.readers.text_times import match_time

HEAD_BYTES = 2**21  # the header must end within this
_MAX_HEAD_CELLS = 10_000
_MIN_HEAD_ROWS = 30  # parsed even if they exceed _MAX_HEAD_CELLS
_MAX_HEAD_ROWS = 500
_DELIMITERS = "\t;|,"  # in order of preference; the comma is last because it may be a decimal mark
_MISSING_MARKERS = frozenset(MISSING_MARKERS.to_pylist())


class Dialect(NamedTuple):
    """The syntax and the header of one CSV file."""

    encoding: str
    delimiter: str
    escape_char: str | None
    has_escaped_nulls: bool  # whether the file has both `escape_char` and \N for a missing value
    decimal_marks: frozenset[str]  # those that columns of numbers in the first rows require
    header_lines: int  # lines before the first row of data
    names: list[str]
    row_bytes: int  # the longest of the first rows; 0 if the file has no rows

    @property
    def ambiguous_characters(self) -> str:
        """The marks whose meaning in a value such as 1,234 does not follow from the delimiter alone."""
        return {",": "", ";": ".,"}.get(self.delimiter, ",")


class _DelimiterScore(NamedTuple):
    """The evidence for a delimiter. Scores compare field by field, and the highest wins."""

    has_known_name: bool
    has_multiple_columns: bool
    n_regular_rows: int  # rows with as many cells as the header


class _ParsedHead(NamedTuple):
    """The head of a file, split by one candidate delimiter."""

    score: _DelimiterScore
    delimiter: str
    header_lines: int
    header: list[str]
    rows: list[list[str]]  # the non-empty rows after the header


def read_dialect(path: Location, known_name: str | None, options: FileOptions, is_name_certain: bool) -> Dialect:
    """Infer the parts of a file's dialect that `options` does not specify.

    `known_name` is a column that the file should have, which distinguishes the header from a title. If
    `is_name_certain` is set, as for a model's feature, a row with that name is the header even if it looks like data.
    """
    text, encoding, is_whole_file = _read_head(path, options.encoding)
    has_header = options.header is not False
    parsed_heads = [
        _parse_head(text, delimiter, options.escape_char, known_name, has_header, is_whole_file)
        for delimiter in options.delimiter or _DELIMITERS
    ]
    head = max(parsed_heads, key=lambda parsed_head: parsed_head.score)
    escape_char = options.escape_char
    if escape_char is None and _has_backslash_escapes(text, head.delimiter):
        escape_char = "\\"
        head = _parse_head(text, head.delimiter, escape_char, known_name, has_header, is_whole_file)
    names = [name.strip() for name in head.header]
    if not names:
        raise DataError(f"{path} has no header row in its first {HEAD_BYTES // 2**20} MiB")
    rows = [row for row in head.rows if len(row) == len(names)]
    is_header_certain = options.header is not None or (is_name_certain and head.score.has_known_name)
    if not is_header_certain and _is_data_row(names, rows, known_name):
        raise DataError(
            f"{path} has no header row: its first row looks like data. Pass --no-header, which names the columns "
            f"0 to {len(names) - 1}, or --header if the row does hold names"
        )
    row_bytes = max((sum(map(len, row)) + len(row) for row in head.rows), default=0 if is_whole_file else HEAD_BYTES)
    has_escaped_nulls = escape_char == "\\" and _has_escaped_nulls(text, head.delimiter, path)
    decimal_marks = frozenset(options.decimal) if options.decimal else _find_decimal_marks(rows)
    return Dialect(
        encoding, head.delimiter, escape_char, has_escaped_nulls, decimal_marks, head.header_lines, names, row_bytes
    )


def _read_head(path: Location, encoding: str | None) -> tuple[str, str, bool]:
    """Return the text at the start of a file, its encoding, and whether that is the whole file."""
    try:
        with open_decompressed(path, HEAD_BYTES) as stream:
            head = stream.read(HEAD_BYTES)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    is_whole_file = len(head) < HEAD_BYTES
    if not is_whole_file:
        head = head.rstrip(bytes(range(128, 256)))  # it must not end inside a multi-byte character
    if encoding is None:
        # The library's statistics are tuned for prose, and fail on tables. These settings leave only the test of
        # whether the bytes are valid in each encoding.
        match = charset_normalizer.from_bytes(
            head,
            steps=1,
            chunk_size=1,
            threshold=math.inf,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            preemptive_behaviour=False,
        ).best()
        encoding = None if match is None else match.encoding
    if encoding is None:
        raise DataError(f"{path} is neither Parquet, LIBSVM nor text in a known encoding; for text, set --encoding")
    text = head.decode(encoding, errors="replace").removeprefix("\ufeff")
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"{path} is neither Parquet, LIBSVM nor text in the encoding {encoding}: line {line_number} has a NUL "
            "character; remove it, or set --encoding"
        )
    if not text.strip():
        raise DataError(f"{path} is empty")
    return text, encoding, is_whole_file


def _parse_head(
    text: str, delimiter: str, escape_char: str | None, known_name: str | None, has_header: bool, is_whole_file: bool
) -> _ParsedHead:
    """Split the head by `delimiter`, find its header row, and score the result."""
    rows, line_numbers = _split_rows(text, delimiter, escape_char)
    if not is_whole_file:
        rows = rows[:-1]  # the last row may be truncated
    if not rows:
        return _ParsedHead(_DelimiterScore(False, False, 0), delimiter, 0, [], [])
    width_counts = Counter(map(len, rows))
    common_width = max(width_counts, key=lambda width: (width_counts[width], width))
    if not has_header:
        # Only a line with one cell is a title. Any other row of the wrong width is reported when the file is parsed.
        n_titles = 0
        if common_width > 1:
            n_titles = next(index for index, row in enumerate(rows) if len(row) > 1)
        title_lines = line_numbers[n_titles - 1] if n_titles else 0
        names = [str(position) for position in range(common_width)]
        score = _DelimiterScore(False, common_width > 1, width_counts[common_width])
        return _ParsedHead(score, delimiter, title_lines, names, rows[n_titles:])
    header_index, has_known_name = _find_header_row(rows, common_width, known_name)
    header = rows[header_index]
    score = _DelimiterScore(has_known_name, len(header) > 1, width_counts[len(header)])
    return _ParsedHead(score, delimiter, line_numbers[header_index], header, rows[header_index + 1 :])


def _split_rows(text: str, delimiter: str, escape_char: str | None) -> tuple[list[list[str]], list[int]]:
    """Return the first non-empty rows, and the one-based number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, escapechar=escape_char)
    rows = []
    line_numbers = []
    n_cells = 0
    with suppress(csv.Error):  # a cell exceeds the csv module's size limit; the rows before it suffice
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append(row)
                line_numbers.append(reader.line_num)
                n_cells += len(row)
            max_rows = _MIN_HEAD_ROWS if n_cells > _MAX_HEAD_CELLS else _MAX_HEAD_ROWS
            if len(rows) > max_rows:
                break
    return rows, line_numbers


def _find_header_row(rows: list[list[str]], common_width: int, known_name: str | None) -> tuple[int, bool]:
    """Return the index of the header among `rows`, and whether it contains `known_name`.

    Among the rows with that name, prefer the first that has at most one empty cell. If no row has the name, take the
    first row of the common width in which most cells are non-empty.
    """
    nonempty_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    expected_name = None if known_name is None else normalize_name(known_name)
    named_indices = [
        index
        for index, row in enumerate(rows)
        if nonempty_counts[index] > 1 and expected_name in {normalize_name(cell) for cell in row}
    ]
    if named_indices:
        complete_indices = (index for index in named_indices if nonempty_counts[index] >= common_width - 1)
        return next(complete_indices, named_indices[0]), True
    for index, row in enumerate(rows):
        if len(row) == common_width and 2 * nonempty_counts[index] > common_width:
            return index, False
    return 0, False


def _has_backslash_escapes(text: str, delimiter: str) -> bool:
    """Tell whether `\\"` is an escaped quote, and not a backslash at the end of a cell or before a doubled quote."""

    def count_regular_rows(escape_char: str | None) -> int:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, escapechar=escape_char, strict=True)
        width_counts = Counter[int]()
        with suppress(csv.Error):
            for row in reader:
                width_counts[len(row)] += 1
        return max(width_counts.values(), default=0)

    return '\\"' in text and count_regular_rows("\\") >= count_regular_rows(None)


def find_late_escapes(path: Location, dialect: Dialect) -> Dialect | None:
    """Return the dialect with backslash escapes if the file's first `\\"`, which may follow the head, is one."""
    with (
        suppress(OSError, pa.ArrowException),  # the CSV reader reports an unreadable file
        io.TextIOWrapper(open_decompressed(path), dialect.encoding, errors="replace", newline="") as file,
    ):
        has_nulls = False
        while text := file.read(HEAD_BYTES) + file.readline(HEAD_BYTES):
            has_nulls = has_nulls or ("\\N" in text and _has_escaped_nulls(text, dialect.delimiter, path))
            if '\\"' in text:
                has_escapes = _has_backslash_escapes(text, dialect.delimiter)
                return dialect._replace(escape_char="\\", has_escaped_nulls=has_nulls) if has_escapes else None
    return None


def _has_escaped_nulls(text: str, delimiter: str, path: Location) -> bool:
    """Return whether a cell is \\N. Unescaping turns it into N, so raise DataError if a cell is an unquoted N too."""
    cell_character = rf"[^{re.escape(delimiter)}\r\n]"
    if not re.search(rf"(?<!{cell_character})\\N(?!{cell_character})", text):
        return False
    if re.search(rf"(?<!{cell_character})N(?!{cell_character})", text):
        raise DataError(f"{path} has backslash escapes, so its \\N is indistinguishable from N; quote its text cells")
    return True


def _is_number_or_time(cell: str) -> bool:
    number = match_number(cell)
    return (number is not None and number.unit.is_known) or match_time(cell) is not None


def _is_data_row(names: list[str], rows: list[list[str]], known_name: str | None) -> bool:
    """Return whether `names`, the presumed header, resembles the `rows` beneath it.

    A name is *typed* if it is a number or a time, and *repeated* if it also occurs as a value in its column.
    """
    typed_names = []
    is_typed_name_repeated = []
    is_text_name_repeated = []
    for position, name in enumerate(names):
        if name.lower() in _MISSING_MARKERS:
            continue
        stripped_cells = (row[position].strip() for row in rows)
        cells = [cell for cell in stripped_cells if cell.lower() not in _MISSING_MARKERS]
        if _is_number_or_time(name):
            typed_names.append(name)
            is_typed_name_repeated.append(name in cells)
            continue
        is_known_name = known_name is not None and normalize_name(name) == normalize_name(known_name)
        if is_known_name and name not in cells:
            return False
        sample = cells[:_MIN_HEAD_ROWS]
        if 2 * sum(map(_is_number_or_time, sample)) > max(len(sample), 1):  # text above mostly typed values
            return False
        is_text_name_repeated.append(name in cells)
    if not typed_names:
        n_text_names = len(is_text_name_repeated)
        return n_text_names > 1 and 2 * sum(is_text_name_repeated) > n_text_names
    return not _is_column_numbering(typed_names) or all(is_typed_name_repeated) or any(is_text_name_repeated)


def _is_column_numbering(names: list[str]) -> bool:
    """Return whether `names` are consecutive integers: from 0 as in pandas, several years, or more than three."""
    if not all(re.fullmatch("[0-9]+", name) for name in names):
        return False
    first = int(names[0])
    is_consecutive = names == [str(first + index) for index in range(len(names))]
    are_years = first > 1000 and len(names) > 1
    return is_consecutive and (first == 0 or are_years or len(names) > 3)


def _find_decimal_marks(rows: list[list[str]]) -> frozenset[str]:
    """Return the decimal marks that some column of numbers requires. Values such as 1,234 require neither."""
    cells = [cell.strip() for row in rows for cell in row]
    if not cells:
        return frozenset()
    text = pa.array(cells, pa.large_string())
    numbers = NumberMatches(PatternIndex(text))
    shape = (len(rows), -1)
    has_mark = pc.match_substring_regex(text, "[.,]").to_numpy(zero_copy_only=False)
    is_numeric_column = (numbers.is_number | ~has_mark).reshape(shape).all(axis=0)
    requires_mark = {
        ".": numbers.is_number & ~numbers.fits_mark[","],
        ",": numbers.is_number & ~numbers.fits_mark["."],
    }
    return frozenset(mark for mark in DECIMAL_MARKS if requires_mark[mark].reshape(shape)[:, is_numeric_column].any())
