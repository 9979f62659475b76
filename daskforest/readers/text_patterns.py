"""Parse text by digit pattern, with vectorized operations.

Replacing each digit by 0 turns millions of values such as `1,416 mi` into a few *patterns* such as `0,000 mi`. A
regular expression runs once for each pattern, and NumPy reads the digits of all values at the match's byte offsets.
"""

import re
from collections.abc import Callable, Sequence
from copy import copy
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.dtypes import Array

Match = TypeVar("Match")
ByteRange = tuple[int, int]  # half-open offsets in the UTF-8 encoding of a value

EMPTY_BYTE_RANGE: ByteRange = (0, 0)

_MAX_VALUE_BYTES = 400  # a float64 written out in full is shorter
_MAX_UNFILTERED_PATTERNS = 64  # with more patterns, Arrow's regex prefilter is worth its fixed cost
_ZERO = ord("0")
# A digit after one of these characters stays in the pattern, as it is part of a word: m2, ft3, cm^2, Q4.
_PRECEDES_LITERAL_DIGIT = np.isin(np.arange(256), list(b"mt^qQ"))


def get_byte_range(match: re.Match[str], group: str | int) -> ByteRange:
    """Return the offsets of a group in the UTF-8 encoding of the matched string."""
    start, stop = match.span(group)
    return EMPTY_BYTE_RANGE if start < 0 else (len(match.string[:start].encode()), len(match.string[:stop].encode()))


class PatternIndex:
    """The digit patterns of an array of strings. A null or overlong value has the empty pattern."""

    def __init__(self, text: pa.Array) -> None:
        is_short = pc.less_equal(pc.binary_length(text), _MAX_VALUE_BYTES)
        text = pc.if_else(is_short, text, "").fill_null("").cast(pa.large_string())
        _, offsets, characters = text.buffers()
        self._offsets = np.frombuffer(offsets, np.int64)[text.offset :][: len(text) + 1]
        # The padding makes the offset of an empty last value a valid index.
        self._bytes = np.append(np.frombuffer(characters or b"", np.uint8)[: self._offsets[-1]], np.uint8(0))
        is_masked = self._bytes - np.uint8(_ZERO) < 10
        is_masked[1:] &= ~_PRECEDES_LITERAL_DIGIT[self._bytes[:-1]]
        masked = _build_strings(self._offsets, np.where(is_masked, np.uint8(_ZERO), self._bytes)).dictionary_encode()
        self.patterns = masked.dictionary
        self._indices = masked.indices.to_numpy()  # of each value's pattern

    def match(
        self, match_pattern: Callable[[str], Match | None], prefilter: str, no_match: Match
    ) -> tuple["PatternIndex", list[Match]]:
        """Apply `match_pattern`, which must return None for any pattern that the RE2 expression `prefilter` rejects.

        Return an index in which the patterns with no match are one empty pattern, and the match of each pattern in it.
        """
        candidates = np.arange(len(self.patterns))
        if len(candidates) > _MAX_UNFILTERED_PATTERNS:
            candidates = pc.indices_nonzero(pc.match_substring_regex(self.patterns, prefilter)).to_numpy()
        new_indices = np.zeros(len(self.patterns), np.int32)
        patterns = [""]
        matches = [no_match]
        for index, pattern in zip(candidates.tolist(), self.patterns.take(candidates).to_pylist(), strict=True):
            if (match := match_pattern(pattern)) is not None:
                new_indices[index] = len(matches)
                patterns.append(pattern)
                matches.append(match)
        matched = copy(self)
        matched.patterns = pa.array(patterns, pa.large_string())
        matched._indices = new_indices[self._indices]
        return matched, matches

    def broadcast(self, by_pattern: Sequence[object] | Array) -> Array:
        """Convert an entry for each pattern to an entry for each value."""
        return np.asarray(by_pattern).take(self._indices, axis=0)

    def read_integers(self, byte_ranges: Sequence[ByteRange]) -> Array:
        """Return the digits of each value in its pattern's byte range as an integer, or 0 if the range is empty."""
        starts, stops = np.array(byte_ranges, np.int64).T
        integers = np.zeros(len(self._indices), np.int64)
        if max_width := int((stops - starts).max()):
            offsets = self._offsets[:-1] + self.broadcast(starts)
            widths = self.broadcast(stops - starts)
            for digit_index in range(max_width):
                digits = self._bytes.take(offsets + digit_index, mode="clip") - np.uint8(_ZERO)
                integers = np.where(digit_index < widths, 10 * integers + digits, integers)
        return integers

    def read_substrings(self, byte_ranges: Sequence[ByteRange]) -> pa.Array:
        """Return the text of each value in its pattern's byte range."""
        bounds = self._offsets[:-1, None] + self.broadcast(np.array(byte_ranges, np.int64))
        return _build_strings(bounds.reshape(-1), self._bytes).take(np.arange(0, bounds.size, 2))


def _build_strings(offsets: Array, characters: Array) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(characters))
