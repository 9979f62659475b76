"""Options that specify how to read a table whose content is ambiguous."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from daskforest.core.errors import ParameterError
from daskforest.core.params import is_integer_value, validate_parameter


@dataclass(frozen=True)
class FileOptions:
    """Settings for ambiguous input. None means that the setting is inferred from the data, or taken from the model.

    `delimiter`, `encoding`, `header` and `escape_char` apply to CSV files, and `first_index` to LIBSVM files. The
    others apply to any table.
    """

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None  # as for strptime
    na: Sequence[str] = ()  # additional strings that denote a missing value
    first_index: int | None = None  # whether a LIBSVM file counts its columns from 0 or from 1
    header: bool | None = None  # if False, the columns are named "0", "1" and so on
    escape_char: str | None = None  # precedes a quote within a quoted cell, in place of a second quote
    century_start: int | None = None  # the first of the 100 years that two-digit years denote
    case_sensitive: bool = False  # do not merge categories or labels that differ only in letter case
    skip_missing_target: bool = False  # skip the rows whose target is missing

    def __post_init__(self) -> None:
        for name in ("delimiter", "escape_char"):
            value = getattr(self, name)
            is_character = value is None or (len(value) == 1 and value.isascii())
            validate_parameter(name, value, is_character, "one ASCII character")
        validate_parameter("decimal", self.decimal, self.decimal in (None, ".", ","), "'.' or ','")
        validate_parameter("first_index", self.first_index, self.first_index in (None, 0, 1), "0 or 1")
        is_text_list = not isinstance(self.na, str) and all(isinstance(text, str) for text in self.na)
        validate_parameter("na", self.na, is_text_list, "a list of strings")
        validate_parameter("header", self.header, self.header in (None, True, False), "True, False or None")
        is_year = self.century_start is None or is_integer_value(self.century_start, 1000, 9900)
        validate_parameter("century_start", self.century_start, is_year, "a four-digit year")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise ParameterError(str(error)) from error
        if self.date_format is not None:
            is_format = _is_date_format(self.date_format)
            validate_parameter("date_format", self.date_format, is_format, "a format such as %d/%m/%Y")


def _is_date_format(date_format: str) -> bool:
    try:
        pd.to_datetime(["0"], format=date_format, errors="coerce")
    except (ValueError, re.error):
        return False
    return "%" in date_format
