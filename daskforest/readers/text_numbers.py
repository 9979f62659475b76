"""Parse numbers that are written as text, with signs, decimal and thousands marks, currencies and units.

Matching works on digit patterns (see `text_patterns`). A value *fits* a decimal mark if it is a valid number when that
character is the decimal mark: 1,234 fits both marks, and 1,5 fits only the comma.
"""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.dtypes import Array
from daskforest.core.parsing import DECIMAL_MARKS
from daskforest.readers.columns import replace_with_null
from daskforest.readers.text_patterns import EMPTY_BYTE_RANGE, ByteRange, PatternIndex, get_byte_range

_SPACES = " \xa0\u2009\u202f"
_GROUP_SEPARATORS = _SPACES + "'\u2019"
_CURRENCY_SYMBOLS = "$¢£¤¥֏؋৳฿៛\u20a0-\u20c0﷼\uff04\uffe0\uffe1\uffe5"
_CURRENCY_NAMES = (
    "AED ARS AUD BDT BGN BRL BTC CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK JPY KES KRW KWD "
    "KZT LKR MAD MXN MYR NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD THB TRY TWD TZS UAH UGX USD VND "
    "XAF XOF ZAR Rs Rp RM kr zł Kč Ksh"
)
_UNIT_NAMES = (
    "% ‰ ° °c °f k m km cm mm μm um nm mi mile ft feet in inch inche yd meter metre m2 m3 km2 cm2 cm3 ft2 sqft sqm ha "
    "acre kg g mg μg ug mcg gram t ton tonne lb oz l ml cl dl cc gal liter litre s ms us μs ns sec second min minute h "
    "hr hour mph kph kmh km/h m/s knot rpm hz khz mhz ghz w kw wh kwh gw gwh hp bhp v kv mah ma j kj cal kcal pa hpa "
    "kpa bar psi mmhg db b kb mb gb tb kib mib gib kbp mbp gbp mpg kmpl km/l km/kg mg/dl mmol/l ppm ppb bpm px bn "
    "million billion thousand lakh crore dollar euro pound cent"
)
_KNOWN_UNITS = frozenset(f"{_UNIT_NAMES} {_CURRENCY_NAMES.lower()}".split())
_CASE_SENSITIVE_UNIT = re.compile(r"[mM](W|Wh|V|Pa|J)|M|[MG]b")  # milli or mega; bit or byte

MAGNITUDE_UNITS = frozenset(["k", "M", "bn", "thousand", "million", "billion", "lakh", "crore"])

_SIGN = "[-+\u2013\u2212]"
_SPACE = f"[{_SPACES}]*"
# Hebrew, Arabic, Devanagari, Thai, kana, Han and Hangul, without their digits.
_OTHER_SCRIPTS = "\u05d0-\u05ea\u0621-\u064a\u0900-\u0963\u0e01-\u0e4e\u3041-\u30fc\u4e00-\u9fff\uac00-\ud7a3"
_LETTER = f'A-Za-zµÀ-ÖØ-öø-žΑ-ωА-я°º℃℉%‰"″{_CURRENCY_SYMBOLS}{_OTHER_SCRIPTS}'
_WORD = rf"[{_LETTER}][{_LETTER}./²³]*(?:\^[23])?"
_UNIT_WITH_DIGITS = rf"(?:{_WORD}/)?(?:[ck]?m|ft)[23]|m/s[0-9]|{_WORD}/[0-9]{{3}} ?(?:km|g|ml)"
_SPACED_CURRENCY = r"(?:R|TL|Ft|S?Fr\.?|S/\.?|Bs\.?) "  # without the space, R10 is an identifier
# Only a currency may precede the digits: `city 12` and `N14228` are identifiers.
_CURRENCY = rf"[A-Z]{{0,3}} ?[{_CURRENCY_SYMBOLS}]|(?i:{_CURRENCY_NAMES.replace(' ', '|')})\.?|{_SPACED_CURRENCY}"
_ZERO_CENTS = "[.,:/][-\u2013]{1,2}"  # as in `CHF 12.-`, which is positive
_QUANTITY = (
    rf"(?P<open>\({_SPACE})?(?P<sign>{_SIGN})?(?:(?P<prefix>{_CURRENCY}|%){_SPACE}(?P<inner_open>\()?"
    rf"(?P<inner_sign>{_SIGN})?)?(?P<number>(?P<digits>[.,]?[0-9](?:[0-9.,{_GROUP_SEPARATORS}]*[0-9])?\.??)"
    rf"(?P<exponent>[eE][-+]?[0-9]+)?|(?i:inf|infinity))(?P<inner_close>\))?"
    rf"(?:(?P<zero_cents>{_ZERO_CENTS})|(?P<trailing_sign>-))?"
    rf"(?:(?P<space>{_SPACE})(?P<suffix>(?:/ ?)?(?:{_WORD} (?:/ )?)?(?:{_WORD}|{_UNIT_WITH_DIGITS})))?"
    rf"(?P<close>{_SPACE}\))?"
)
_QUANTITY_REGEX = re.compile(_QUANTITY)
_PROBE_ROWS = 16  # Arrow is slow to fail on a whole array


def _compile_digits(decimal_mark: str, is_grouped: bool) -> re.Pattern[str]:
    point = re.escape(decimal_mark)
    thousands_mark = "," if decimal_mark == "." else "."
    separator = f"[{thousands_mark}{_GROUP_SEPARATORS}]"
    if is_grouped:  # in threes, or as in India: 12,34,567
        return re.compile(rf"(\d{{1,3}}({separator}\d{{3}})+|\d\d?({separator}\d\d)+{separator}\d{{3}})({point}\d*)?")
    return re.compile(rf"\d+({point}\d*)?|{point}\d+")


_UNGROUPED_DIGITS = {mark: _compile_digits(mark, False) for mark in DECIMAL_MARKS}
_GROUPED_DIGITS = {mark: _compile_digits(mark, True) for mark in DECIMAL_MARKS}


class Unit(NamedTuple):
    """The currency or the word that accompanies a number."""

    name: str  # normalized; empty for a number with no unit
    is_known: bool = True  # a currency or a unit of measurement, as opposed to any other word
    is_attached: bool = False  # with no space before it, as in the seat 12A


class NumberPattern(NamedTuple):
    """The properties of all values that share one digit pattern of a number."""

    byte_range: ByteRange  # of the number, without its sign and unit
    unit: Unit
    is_negative: bool
    ungrouped_marks: str  # the decimal marks with which it is a number without thousands separators
    grouped_marks: str  # likewise with thousands separators, provided that the first digit is not 0
    characters: frozenset[str]  # those of the number that are not digits
    is_digit_string: bool  # two or more digits, with at most a prefix of letters


_NO_MATCH = NumberPattern(EMPTY_BYTE_RANGE, Unit(""), False, "", "", frozenset(), False)


@lru_cache(maxsize=4096)
def match_number(pattern: str) -> NumberPattern | None:
    """Return the properties of a digit pattern, or None if it is not a number with either decimal mark."""
    match = _QUANTITY_REGEX.fullmatch(pattern)
    if match is None:
        return None
    open_count = sum(match[name] is not None for name in ("open", "inner_open"))
    close_count = sum(match[name] is not None for name in ("close", "inner_close"))
    signs = [match[name] for name in ("sign", "inner_sign", "trailing_sign") if match[name]]
    if open_count != close_count or open_count + len(signs) > 1 or (match["suffix"] and not match["digits"]):
        return None
    digits = (match["digits"] or "0") + (match["zero_cents"] or "")[:1].strip(":/")
    ungrouped = "".join(mark for mark in DECIMAL_MARKS if _UNGROUPED_DIGITS[mark].fullmatch(digits))
    grouped = "".join(mark for mark in DECIMAL_MARKS if _GROUPED_DIGITS[mark].fullmatch(digits))
    if not ungrouped and not grouped:
        return None
    return NumberPattern(
        byte_range=get_byte_range(match, "number"),
        unit=_normalize_unit(match["prefix"], match["suffix"], is_attached=not match["space"]),
        is_negative=open_count > 0 or signs not in ([], ["+"]),  # in accounting, (12) is negative
        ungrouped_marks=ungrouped,
        grouped_marks=grouped,
        characters=frozenset(match["number"]) - frozenset("0123456789"),
        is_digit_string=len(match["number"]) > 1
        and pattern.isalnum()
        and match["number"].isdigit()
        and not match["suffix"],
    )


def _normalize_unit(prefix: str | None, suffix: str | None, is_attached: bool) -> Unit:
    """Return one unit for variants such as `KG`, `kg.` and `kgs`."""
    currency = (prefix or "").replace(" ", "").rstrip(".").lower()
    if suffix is None:
        return Unit(currency)
    name = re.sub(r"[. ^]", "", unicodedata.normalize("NFKC", suffix.replace("º", "°")))
    name = name.replace("/000", "/100").replace("/s0", "/s2")  # a pattern has 0 for these digits
    if _CASE_SENSITIVE_UNIT.fullmatch(name):
        return Unit(f"{currency} {name}".strip())
    is_identifier_letter = is_attached and re.fullmatch("[A-JL-Z]", name) is not None
    name = name.lower()
    if len(name) > 2 and name not in _KNOWN_UNITS and "/" not in name:
        name = name.removesuffix("s")
    is_known = (name in _KNOWN_UNITS and not is_identifier_letter) or re.search(
        f"[{_CURRENCY_SYMBOLS}]", name
    ) is not None
    if is_known or currency:
        return Unit(f"{currency} {name}".strip())
    return Unit(name, False, is_attached)


def is_currency(unit_name: str) -> bool:
    """Return whether a normalized unit name is a currency symbol or abbreviation."""
    return re.fullmatch(f"(?:{_CURRENCY}) ?", f"{unit_name} ", re.IGNORECASE) is not None


class NumberMatches:
    """The values of an array that are numbers. Each Array attribute or result has an entry for each value."""

    def __init__(self, index: PatternIndex) -> None:
        self._index, self._patterns = index.match(match_number, f"^(?:{_QUANTITY})$", _NO_MATCH)
        byte_ranges = [pattern.byte_range for pattern in self._patterns]
        first_digits = [(start, min(start + 1, stop)) for start, stop in byte_ranges]
        self._starts_with_zero = self._index.read_integers(first_digits) == 0
        self.fits_mark = {mark: self._match_decimal_mark(mark) for mark in DECIMAL_MARKS}
        self.is_number = self.fits_mark["."] | self.fits_mark[","]

    def _match_decimal_mark(self, mark: str) -> Array:
        is_ungrouped = self._index.broadcast([mark in pattern.ungrouped_marks for pattern in self._patterns])
        is_grouped = self._index.broadcast([mark in pattern.grouped_marks for pattern in self._patterns])
        return is_ungrouped | (is_grouped & ~self._starts_with_zero)

    def contains_any(self, characters: str) -> Array:
        """Return whether each value's number, without its sign and unit, has one of `characters`."""
        return self._index.broadcast([not pattern.characters.isdisjoint(characters) for pattern in self._patterns])

    def is_fractional(self, decimal_mark: str) -> Array:
        """Return whether each value needs a float: it has the decimal mark or an exponent, or is infinite."""
        return self.contains_any(f"{decimal_mark}eEiI")

    @property
    def is_zero_padded(self) -> Array:
        """Whether each value is a string of digits with a leading zero, such as 007."""
        return self._index.broadcast([pattern.is_digit_string for pattern in self._patterns]) & self._starts_with_zero

    def index_units(self) -> tuple[list[Unit], Array]:
        """Return the distinct units, and the index of each value's unit among them."""
        positions: dict[Unit, int] = {}
        indices = [positions.setdefault(pattern.unit, len(positions)) for pattern in self._patterns]
        return list(positions), self._index.broadcast(indices)

    def parse(self, decimal_mark: str, is_integer: bool) -> pa.Array:
        """Return the numbers, with null for a value that is not a number with this decimal mark."""
        digits = self._index.read_substrings([pattern.byte_range for pattern in self._patterns])
        characters = frozenset[str]().union(*(pattern.characters for pattern in self._patterns))
        for separator in characters.intersection(_GROUP_SEPARATORS + ".,") - {decimal_mark}:
            digits = pc.replace_substring(digits, separator, "")
        if decimal_mark == "," and "," in characters:
            digits = pc.replace_substring(digits, ",", ".")
        if any(pattern.is_negative for pattern in self._patterns):
            is_negative = pa.array(self._index.broadcast([pattern.is_negative for pattern in self._patterns]))
            digits = pc.if_else(is_negative, pc.binary_replace_slice(digits, 0, 0, "-"), digits)
        digits = replace_with_null(digits, pa.array(~self.fits_mark[decimal_mark]))
        integers = _cast_to_first_type(digits, [pa.int64(), pa.uint64()]) if is_integer else None
        return digits.cast(pa.float64()) if integers is None else integers


def _cast_to_first_type(text: pa.Array, dtypes: list[pa.DataType]) -> pa.Array | None:
    for dtype in dtypes:
        try:
            text[:_PROBE_ROWS].cast(dtype)
            return text.cast(dtype)
        except pa.ArrowInvalid:
            continue
    return None


def cast_plain_numbers(text: pa.Array, allows_integers: bool, allows_floats: bool) -> pa.Array | None:
    """Return Arrow's cast if it reads every value and none is zero-padded or hexadecimal, and otherwise None."""
    dtypes = [pa.int64(), pa.uint64()] if allows_integers else []
    if allows_floats:
        dtypes.append(pa.float64())
    numbers = _cast_to_first_type(text, dtypes)
    if numbers is None or text.null_count == len(text):
        return numbers
    _, offsets, characters = text.buffers()
    offset_dtype = np.int64 if pa.types.is_large_string(text.type) else np.int32
    bounds: Array = np.frombuffer(offsets, offset_dtype)[text.offset :][: len(text) + 1]
    text_bytes = np.frombuffer(characters, np.uint8)
    starts = bounds[:-1][np.diff(bounds) > 1]
    # After a leading zero, a digit means padding and a letter hexadecimal. Both sort from "0", and "." sorts before it.
    after_zero = text_bytes[starts[text_bytes[starts] == ord("0")] + 1]
    return None if (after_zero >= ord("0")).any() else numbers


def parse_unitless_numbers(text: pa.Array, decimal_mark: str) -> pa.Array | None:
    """Return the numbers if every value that is not null fits `decimal_mark`, and has no unit and no zero padding."""
    matches = NumberMatches(PatternIndex(text))
    is_valid = text.is_valid().to_numpy(zero_copy_only=False)
    is_plain = matches.fits_mark[decimal_mark] & ~matches.is_zero_padded
    if any(unit.name for unit in matches.index_units()[0]) or not is_plain[is_valid].all():
        return None
    return matches.parse(decimal_mark, not matches.is_fractional(decimal_mark).any())
