"""Merging the spellings of a category or class label that differ only in letter case or Unicode normalization.

Such spellings have the same *folded* name. One of them is chosen as the *canonical* spelling, and the others are its
*aliases*. A name is *composed* if it is in Unicode normalization form NFC.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

_CaseStyle = Literal["lower", "upper", "title", "mixed"]

# In a column that has exactly one of these pairs of folded names, case is ignored although they are single letters.
_BINARY_FLAG_LETTERS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
_MAX_TIED_STANDARD_DEVIATIONS = 4  # row counts that differ by no more than this are tied
_MAX_UNIT_SYMBOL_LETTERS = 2
_MAX_LISTED_ALIASES = 5


def fold_case(names: pa.Array) -> pa.Array:
    """Return keys that are equal for names that differ only in letter case or Unicode normalization."""
    lowercase_names = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(names, "NFC")))
    return pc.replace_substring(lowercase_names, "ß", "ss")


def _group_by_folded_name(names: list[str]) -> dict[str, list[str]]:
    folded_names = fold_case(pa.array(names, pa.large_string())).to_pylist()
    groups = defaultdict(list)
    for folded_name, name in zip(folded_names, names, strict=True):
        groups[folded_name].append(name)
    return groups


def find_aliases(counts: Mapping[str, float], is_case_sensitive: bool = False) -> dict[str, str]:
    """Map each alias to its canonical spelling, in sorted order. `counts` has the row count of each spelling.

    If `is_case_sensitive`, only spellings that differ in Unicode normalization are merged.
    """
    composed_names = {name: unicodedata.normalize("NFC", name) for name in counts}
    composed_counts: dict[str, float] = defaultdict(float)
    for name, count in counts.items():
        composed_counts[composed_names[name]] += count
    case_aliases = {} if is_case_sensitive else _choose_canonical_spellings(composed_counts)

    aliases = {}
    for name, composed_name in sorted(composed_names.items()):
        canonical_name = case_aliases.get(composed_name, composed_name)
        if canonical_name != name:
            aliases[name] = canonical_name
    return aliases


def _choose_canonical_spellings(counts: Mapping[str, float]) -> dict[str, str]:
    """Map every spelling in a group of case variants to the most frequent spelling of the group."""
    groups = _group_by_folded_name(sorted(counts))
    is_binary_flag = any(groups.keys() == letters for letters in _BINARY_FLAG_LETTERS)
    merged_groups = [
        names for names in groups.values() if len(names) > 1 and (is_binary_flag or not _is_case_significant(names))
    ]
    style_counts = Counter[_CaseStyle]()
    for names in merged_groups:
        for name in names:
            style_counts[_get_case_style(name)] += int(counts[name])

    canonical_names: dict[str, str] = {}
    for names in merged_groups:
        max_count = max(counts[name] for name in names)
        tolerance = _MAX_TIED_STANDARD_DEVIATIONS * math.sqrt(max_count)  # treats the count as a Poisson variable
        tied_names = [name for name in names if max_count - counts[name] <= tolerance]
        # The column's most frequent style breaks ties, so that the canonical spellings sort as in a consistent column.
        canonical_name = max(tied_names, key=lambda name: (style_counts[_get_case_style(name)], counts[name], name))
        canonical_names |= dict.fromkeys(names, canonical_name)
    return canonical_names


def _get_case_style(name: str) -> _CaseStyle:
    if name == name.lower():
        return "lower"
    if name == name.upper():
        return "upper"
    if name in (name.title(), name.capitalize()):
        return "title"
    return "mixed"


def _is_case_significant(names: list[str]) -> bool:
    """Return whether case variants are probably distinct identifiers, and so must not be merged."""
    letters = [character for character in names[0].lower() if character.isalpha()]
    has_mixed_case = [_get_case_style(name) == "mixed" for name in names]
    if len(set(letters)) == 1:  # such as "a" and "A", or "aa" and "Aa"
        return True
    if all(has_mixed_case):  # such as "aBc" and "abC"
        return True
    return len(letters) <= _MAX_UNIT_SYMBOL_LETTERS and any(has_mixed_case)  # such as "mW" and "MW"


def match_case_variants(names: Iterable[str], known_names: list[str]) -> dict[str, str]:
    """Map each name that is not in `known_names` to the known name of which it is a variant.

    That is its composed form if that is known, and otherwise the only known name with the same folded name. A name
    with no match or an ambiguous match is omitted.
    """
    known_groups = _group_by_folded_name(known_names)
    unknown_groups = _group_by_folded_name(sorted(set(names) - set(known_names)))
    aliases = {}
    for folded_name, spellings in unknown_groups.items():
        candidates = known_groups.get(folded_name, [])
        for name in spellings:
            composed_name = unicodedata.normalize("NFC", name)
            if composed_name in candidates:
                aliases[name] = composed_name
            elif len(candidates) == 1:
                aliases[name] = candidates[0]
    return aliases


def replace_aliases(names: pa.Array, aliases: Mapping[str, str]) -> pa.Array:
    """Return `names` with each alias replaced by its canonical spelling."""
    alias_indices = pc.index_in(names, pa.array(list(aliases), names.type))  # null for a name that is not an alias
    canonical_names = pa.array(list(aliases.values()), names.type)
    return pc.coalesce(canonical_names.take(alias_indices), names)


def describe_aliases(aliases: Mapping[str, str]) -> str:
    """Format the first few aliases for a log message, as in "'RED' into 'red', and 3 more"."""
    descriptions = []
    for name, canonical_name in list(aliases.items())[:_MAX_LISTED_ALIASES]:
        remark = "" if unicodedata.is_normalized("NFC", name) else " (decomposed Unicode)"
        descriptions.append(f"{name!r}{remark} into {canonical_name!r}")
    n_omitted = len(aliases) - len(descriptions)
    if n_omitted:
        descriptions.append(f"and {n_omitted:,} more")
    return ", ".join(descriptions)
