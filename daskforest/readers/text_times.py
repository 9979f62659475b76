"""Parse dates, times of day and durations that are written as text.

Matching works on digit patterns (see `text_patterns`). A *field order* is one of DMY, MDY and YMD. A *layout* says
where a pattern holds the year, the month and the day under one field order. A *clock* is the hours, minutes, seconds
and time zone of a timestamp or a duration. A *short year* has two digits.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.dtypes import Array
from daskforest.core.parsing import FIELD_ORDERS, TimeType
from daskforest.readers.columns import replace_with_null
from daskforest.readers.text_patterns import EMPTY_BYTE_RANGE, ByteRange, PatternIndex, get_byte_range

TIME_TYPES: tuple[TimeType, ...] = ("unzoned", "zoned", "duration")
POSIX_CENTURY_START = 1969  # strptime reads two-digit years as 1969 to 2068

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
# Hours east of UTC: the zones of RFC 822, and those of Europe and Japan.
_ZONE_HOURS = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6}
_ZONE_HOURS |= {"pst": -8, "pdt": -7, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONE_NAME = "|".join(sorted(_ZONE_HOURS, key=len, reverse=True))
_CLOCK = (
    r"(?P<hours>\d{1,2})(?::(?P<minutes>\d\d?)(?::(?P<seconds>\d\d?)(?:[.,](?P<fraction>\d{1,9})\d*)?)?)?"
    r"(?:\s?(?P<meridiem>[ap])\.?m\.?)?"
)
_ZONE = (
    rf"(?:\s?(?P<zone>{_ZONE_NAME}))?"
    r"(?:\s?(?P<zone_sign>[-+])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?"
    r"(?: (?-i:[A-Z]{3,4})| \([a-z ]+\))?)?"
)
_DURATION = re.compile(
    r"(?:(?P<minus>-)?(?P<days>\d{1,6}) days?,? \+?)?" + _CLOCK.replace("{1,2}", "{1,4}"), re.IGNORECASE
)
_UNIT_DURATION = re.compile(
    r"(?:(?P<days>\d{1,6}) ?d ?)?(?:(?P<hours>\d{1,6}) ?h(?:rs?|ours?)? ?)?"
    r"(?:(?P<minutes>\d{1,6}) ?m(?:in(?:ute)?s?)? ?)?(?:(?P<seconds>\d{1,6}) ?s(?:ec(?:ond)?s?)?)?"
)
# The clock within a timestamp. The year may follow it, as in `Mon Jan 5 10:00:00 2020`.
_TIME_OF_DAY = re.compile(
    rf"(?:(?<=\d)t|(?:,?\s+(?:at\s)?|[:_-])(?=\d\d?(?::|\s?[ap]\.?m))){_CLOCK}{_ZONE}(?=$|\s\d{{4}}$)", re.IGNORECASE
)
_FIELD = rf"\d{{4}}|\d\d?|q[1-4]|{'|'.join(sorted(_MONTHS, key=len, reverse=True))}"
_ORDINAL = r"(?:st|nd|rd|th)?"
_SEPARATOR = r"(?:[-/.m年月]|[년월]\s?|[.,]?\s+(?:of\s)?|)"
_DATE = re.compile(
    rf"(?:{_WEEKDAY}[.,]?\s+)?(?P<first>{_FIELD}){_ORDINAL}(?!(?<=\d)\d)(?P<separator>{_SEPARATOR})"
    rf"(?P<second>{_FIELD}){_ORDINAL}(?!(?<=\d)\d)(?:(?P<last_separator>{_SEPARATOR})(?P<third>{_FIELD}))?[.月日월일]?\s*",
    re.IGNORECASE,
)
_WORDS = "|".join([*_MONTHS, _WEEKDAY, _ZONE_NAME, "st|nd|rd|th|of|at|days?|[tqapmdhs]|hr|hour|min|minute|sec|second"])
_PREFILTER = rf"^(?:[^A-Za-z]|(?i:{_WORDS}))+(?: [A-Z]{{3,4}}| \([A-Za-z ]+\))?$"
_NUMERIC_DATE_SEPARATORS = ("-", "/", "--", "//", "..", ". . ", "年", "年月", "년", "년월", "년 ", "년 월 ")
_SHAPED_DATE_SEPARATORS = (("M", "YN"), ("  ", "YNN"), ("  ", "NNY"))  # valid only with fields of these widths
_YEAR_MONTH_YEARS = (1500, 2200)  # 1234-05 is more likely an identifier than a month
# By the shape of a date (see `_list_field_layouts`), the indices of its year, month and day fields. A date of two
# fields has the constant day 1 as its third.
_FIELD_INDICES_BY_SHAPE = {
    **dict.fromkeys(("YNN", "YMN", "YN", "YM", "YQ"), (0, 1, 2)),
    **dict.fromkeys(("NMY", "NMN"), (2, 1, 0)),
    **dict.fromkeys(("MNY", "MNN"), (2, 0, 1)),
    **dict.fromkeys(("NY", "MY", "QY"), (1, 0, 2)),
}
_FIELD_INDICES_BY_ORDER = {"DMY": (2, 1, 0), "MDY": (2, 0, 1), "YMD": (0, 1, 2)}  # for the shapes NNY and NNN


class _DateField(NamedTuple):
    """A year, month or day: the digits in `byte_range`, or a constant such as the number of a named month."""

    byte_range: ByteRange = EMPTY_BYTE_RANGE
    constant: int = 0

    @property
    def width(self) -> int:
        return self.byte_range[1] - self.byte_range[0]


class _Clock(NamedTuple):
    byte_ranges: dict[str, ByteRange]  # by group name of _CLOCK, _ZONE and _DURATION
    meridiem: str = ""
    day_sign: int = 1
    zone_sign: int = 1
    zone_seconds: int = 0  # of a named zone
    has_units: bool = False  # as in `90m 5s`, whose fields have no maximum


class _TimePattern(NamedTuple):
    time_type: TimeType
    layouts: dict[str, tuple[_DateField, ...]]  # the year, month and day, for each field order that is possible
    clock: _Clock
    separator: str = ""  # of a numeric date whose meaning depends on the field order


_NO_CLOCK = _Clock({})
_NO_MATCH = _TimePattern("unzoned", {}, _NO_CLOCK)
_EPOCH = (_DateField(constant=1970), _DateField(constant=1), _DateField(constant=1))


@lru_cache(maxsize=4096)
def match_time(pattern: str) -> _TimePattern | None:
    """Return how to read a digit pattern as a time, or None if it is not in a built-in format."""
    if any(character.isdigit() and not character.isascii() for character in pattern):
        return None
    duration = _DURATION.fullmatch(pattern)
    has_clock = duration and (len(duration["minutes"] or "") == 2 or duration["meridiem"])
    if duration and has_clock and (duration["seconds"] or len(duration["hours"]) <= 2):
        return _TimePattern("duration", dict.fromkeys(FIELD_ORDERS, _EPOCH), _read_clock(duration))
    duration = _UNIT_DURATION.fullmatch(pattern)
    if pattern and duration:
        clock = _read_clock(duration)._replace(has_units=True)
        return _TimePattern("duration", dict.fromkeys(FIELD_ORDERS, _EPOCH), clock)
    clock = _NO_CLOCK
    is_zoned = False
    if time_of_day := _TIME_OF_DAY.search(pattern):
        clock = _read_clock(time_of_day)
        is_zoned = bool(time_of_day["zone"] or time_of_day["zone_sign"])
        start, stop = time_of_day.span()
        pattern = pattern[:start] + " " * len(time_of_day[0].encode()) + pattern[stop:]  # byte offsets stay valid
    date = _DATE.fullmatch(pattern)
    if date is None:
        return None
    layouts = _list_field_layouts(date)
    if not layouts:
        return None
    depends_on_order = len(set(layouts.values())) > 1
    separator = date["separator"] if depends_on_order else ""
    return _TimePattern("zoned" if is_zoned else "unzoned", layouts, clock, separator)


def _read_clock(match: re.Match[str]) -> _Clock:
    groups = match.groupdict()
    return _Clock(
        byte_ranges={name: get_byte_range(match, name) for name in groups},
        meridiem=(groups.get("meridiem") or "").lower(),
        day_sign=-1 if groups.get("minus") else 1,
        zone_sign=-1 if groups.get("zone_sign") == "-" else 1,
        zone_seconds=3600 * _ZONE_HOURS[(groups.get("zone") or "z").lower()],
    )


def _list_field_layouts(date: re.Match[str]) -> dict[str, tuple[_DateField, ...]]:
    """Return the year, month and day under each field order that the widths and month names of the fields allow."""
    fields = []
    shape = ""  # a letter for each field: Y for four digits, N for fewer, M for a month's name, Q for a quarter
    for group in filter(date.group, ("first", "second", "third")):
        token = date[group].lower()
        if token.isdigit():
            fields.append(_DateField(get_byte_range(date, group)))
            shape += "Y" if len(token) == 4 else "N"
        else:
            fields.append(_DateField(constant=_MONTHS.get(token) or 3 * int(token[1]) - 2))
            shape += "M" if token in _MONTHS else "Q"
    separator = date["separator"]
    if set(shape) <= set("YN"):
        separators = separator + (date["last_separator"] or "")
        if separators not in _NUMERIC_DATE_SEPARATORS and (separators, shape) not in _SHAPED_DATE_SEPARATORS:
            return {}
        is_version = shape == "NNN" and separator == "." and len(date[0].strip()) < 8  # such as 1.2.10
        is_semester = shape == "YN" and separator[0] not in "年년M" and fields[1].width < 2  # such as 2020-1
        if is_version or is_semester:
            return {}
    fields.append(_DateField(constant=1))  # the day, if the date has none
    if shape == "MN" and separator == "-":
        shape = "MY"  # Jan-21, as spreadsheets write a month
    if shape in _FIELD_INDICES_BY_SHAPE:
        indices_by_order = dict.fromkeys(FIELD_ORDERS, _FIELD_INDICES_BY_SHAPE[shape])
    elif shape in ("NNY", "NNN"):
        indices_by_order = _FIELD_INDICES_BY_ORDER
    else:
        return {}
    layouts = {order: tuple(fields[index] for index in indices) for order, indices in indices_by_order.items()}
    return {order: layout for order, layout in layouts.items() if layout[0].width in (2, 4) and layout[2].width <= 2}


class Times(NamedTuple):
    """The values of an array, read as times. Each attribute has an entry for each value."""

    seconds: Array  # from 1970 in UTC for a date; NaN for a value that is not a valid time
    short_years: Array  # the year as written if it has two digits, and otherwise -1


def _convert_dates(years: Array, months: Array, days: Array) -> tuple[Array, Array]:
    """Return the seconds from 1970 to each date, and whether the date exists."""
    month_starts = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    first_days = month_starts.astype("datetime64[D]").astype(np.int64)
    next_first_days = (month_starts + 1).astype("datetime64[D]").astype(np.int64)
    is_valid = (years > 0) & (months >= 1) & (months <= 12) & (days >= 1) & (first_days + days <= next_first_days)
    return (first_days + days - 1) * 86_400, is_valid


def _expand_years(short_years: Array, century_start: int) -> Array:
    return century_start + (short_years - century_start) % 100


class TimeMatches:
    """The values of an array that are times in a built-in format."""

    def __init__(self, index: PatternIndex) -> None:
        self._index, self._patterns = index.match(match_time, _PREFILTER, _NO_MATCH)
        self.has_matches = len(self._patterns) > 1
        self.separators = {pattern.separator for pattern in self._patterns} - {""}

    def has_type(self, time_type: TimeType) -> Array:
        """Return whether each value is of `time_type`. The result is meaningful only for values that are times."""
        return self._index.broadcast([pattern.time_type == time_type for pattern in self._patterns])

    @property
    def has_units(self) -> Array:
        """Whether each value is a duration with units, such as `2h 5m`."""
        return self._index.broadcast([pattern.clock.has_units for pattern in self._patterns])

    def has_separator(self, separator: str) -> Array:
        """Return whether each value is a date with `separator` whose meaning depends on the field order."""
        return self._index.broadcast([pattern.separator == separator for pattern in self._patterns])

    def parse(self, field_order: str, century_start: int) -> Times:
        """Read all values in `field_order`. Two-digit years denote the 100 years from `century_start`."""
        index = self._index
        layouts = [pattern.layouts.get(field_order, (_DateField(),) * 3) for pattern in self._patterns]
        years, months, days = (
            index.read_integers([field.byte_range for field in fields])
            + index.broadcast([field.constant for field in fields])
            for fields in zip(*layouts, strict=True)
        )
        is_short = index.broadcast([year.width == 2 for year, _, _ in layouts])
        full_years = np.where(is_short, _expand_years(years, century_start), years)
        date_seconds, is_valid = _convert_dates(full_years, months, days)
        has_no_day = index.broadcast([year.width > 0 and day.width == 0 for year, _, day in layouts])
        is_valid &= ~has_no_day | ((full_years >= _YEAR_MONTH_YEARS[0]) & (full_years < _YEAR_MONTH_YEARS[1]))
        clock_seconds, nanoseconds, is_valid_clock = self._parse_clocks()
        seconds = np.where(is_valid & is_valid_clock, (date_seconds + clock_seconds) + nanoseconds / 10**9, np.nan)
        return Times(seconds, np.where(is_short & ~np.isnan(seconds), years, -1))

    def _parse_clocks(self) -> tuple[Array, Array, Array]:
        """Return the whole seconds to add to each date, the nanoseconds, and whether the clock is valid."""
        index = self._index
        clocks = [pattern.clock for pattern in self._patterns]

        def read_group(name: str) -> Array:
            return index.read_integers([clock.byte_ranges.get(name, EMPTY_BYTE_RANGE) for clock in clocks])

        hours, minutes, seconds = map(read_group, ("hours", "minutes", "seconds"))
        has_meridiem = index.broadcast([bool(clock.meridiem) for clock in clocks])
        is_valid_hour = np.where(has_meridiem, hours <= 12, (hours <= 24) | self.has_type("duration"))
        afternoon_hours = index.broadcast([12 if clock.meridiem == "p" else 0 for clock in clocks])
        hours = np.where(has_meridiem, hours % 12 + afternoon_hours, hours)
        hours += 24 * read_group("days") * index.broadcast([clock.day_sign for clock in clocks])
        offsets = 3600 * read_group("zone_hours") + 60 * read_group("zone_minutes")
        offsets *= index.broadcast([clock.zone_sign for clock in clocks])
        offsets += index.broadcast([clock.zone_seconds for clock in clocks])
        fraction_ranges = [clock.byte_ranges.get("fraction", EMPTY_BYTE_RANGE) for clock in clocks]
        nanoseconds = read_group("fraction") * index.broadcast(
            [10 ** (9 - stop + start) for start, stop in fraction_ranges]
        )
        total_seconds = 3600 * hours + 60 * minutes + seconds - offsets
        return total_seconds, nanoseconds, self.has_units | (is_valid_hour & (minutes < 60) & (seconds <= 60))


def parse_formatted_times(text: pa.Array, date_format: str, century_start: int) -> Times:
    """Read the values that match a strptime format."""
    is_relative = pc.is_in(text, pa.array(["now", "today"], text.type))  # pandas accepts these under any format
    text = replace_with_null(text, is_relative)
    timestamps = pd.to_datetime(text.to_numpy(zero_copy_only=False), format=date_format, errors="coerce", utc=True)
    is_valid = timestamps.notna()
    timestamps = timestamps.dropna()
    years, months, days, hours, minutes, seconds, microseconds, nanoseconds = (
        getattr(timestamps, name).to_numpy(np.int64)
        for name in ("year", "month", "day", "hour", "minute", "second", "microsecond", "nanosecond")
    )
    times = Times(np.full(len(text), np.nan), np.full(len(text), -1))
    if "%y" in date_format:
        times.short_years[is_valid] = years % 100
        years = _expand_years(years % 100, century_start)
    whole_seconds = _convert_dates(years, months, days)[0] + 3600 * hours + 60 * minutes + seconds
    times.seconds[is_valid] = whole_seconds + (1000 * microseconds + nanoseconds) / 10**9
    return times


def get_format_time_type(date_format: str) -> TimeType:
    """Return the type of the times that a strptime format matches."""
    return "zoned" if "%z" in date_format.lower() else "unzoned"


def get_format_field_order(date_format: str) -> str | None:
    """Return the field order of a strptime format, or None if it is not one of FIELD_ORDERS."""
    letters = "".join(re.findall(r"%([dmyY])", date_format)).upper()
    return letters if letters in FIELD_ORDERS else None


def get_time_type(dtype: pa.DataType) -> TimeType | None:
    """Return the time type of an Arrow type, or None if it is not temporal."""
    if pa.types.is_timestamp(dtype):
        return "zoned" if dtype.tz else "unzoned"
    if pa.types.is_date(dtype):
        return "unzoned"
    return "duration" if pa.types.is_time(dtype) or pa.types.is_duration(dtype) else None
