"""Read the JSON objects of a manifest with type checks. All decoders read through `ManifestSection`.

A *manifest* is the JSON document that describes a store or a saved model. The getters return `Any` because the type
of a value is specified, and checked, at run time.
"""

import reprlib
from collections.abc import Collection, Mapping
from types import UnionType
from typing import Any, get_args

JsonType = type | UnionType

NUMBER = int | float
JSON_VALUE = dict | list | str | int | float | bool | None

_REQUIRED = object()


class ManifestSection:
    """One JSON object of a manifest.

    A missing key or a wrong type raises `ValueError`. Decode inside `ContainerReader.translate_read_errors`, which
    converts that to a `StoreError` with the path of the store or model.
    """

    def __init__(self, values: Mapping[str, object], key_prefix: str = "") -> None:
        """`key_prefix` locates the object in error messages, such as "schema.target."."""
        self._values = values
        self._key_prefix = key_prefix
        self._requested_keys: set[str] = set()

    def list_keys(self) -> list[str]:
        """Return all keys in stored order, without marking them as requested."""
        return list(self._values)

    def get_value(self, key: str, expected_type: JsonType = JSON_VALUE, default: object = _REQUIRED) -> Any:
        """Return the value of `key`. The key is required unless `default` is given."""
        self._requested_keys.add(key)
        if key in self._values:
            self._check_type(key, self._values[key], expected_type)
            return self._values[key]
        if default is _REQUIRED:
            raise ValueError(f"key '{self._key_prefix}{key}' is missing; expected {_format_type(expected_type)}")
        return default

    def get_choice(self, key: str, choices: Collection[str]) -> Any:
        """Return the string value of `key`, which must be one of `choices`."""
        value = self.get_value(key, str)
        if value not in choices:
            raise ValueError(f"key '{self._key_prefix}{key}' is {value!r}; expected one of {', '.join(choices)}")
        return value

    def get_tuple(self, key: str, item_type: JsonType, *, nullable: bool = False, default: object = _REQUIRED) -> Any:
        """Return a JSON array as a tuple, or None for a JSON null if `nullable` is true."""
        items = self.get_value(key, list | None if nullable else list, default)
        if items is None:
            return None
        for index, item in enumerate(items):
            if type(item) is not item_type:
                self._check_type(f"{key}[{index}]", item, item_type)
        return tuple(items)

    def get_section(self, key: str, *, required: bool = True) -> "ManifestSection":
        """Return a nested object. If it is absent and `required` is false, return an empty section."""
        values = self.get_value(key, dict, _REQUIRED if required else {})
        return ManifestSection(values, f"{self._key_prefix}{key}.")

    def reject_unknown_keys(self) -> None:
        """Raise if the object has a key that the decoder did not request, because ignoring it could change results."""
        unknown_keys = self._values.keys() - self._requested_keys
        if unknown_keys:
            expected_keys = ", ".join(sorted(self._requested_keys))
            raise ValueError(f"key '{self._key_prefix}{min(unknown_keys)}' is unknown; expected only {expected_keys}")

    def _check_type(self, key: str, value: object, expected_type: JsonType) -> None:
        # Exact types are compared so that a bool is not accepted as an int.
        if type(value) not in (get_args(expected_type) or (expected_type,)):
            raise ValueError(
                f"key '{self._key_prefix}{key}' is {reprlib.repr(value)}; expected {_format_type(expected_type)}"
            )


def _format_type(json_type: JsonType) -> str:
    if json_type is JSON_VALUE:
        return "a JSON value"
    return json_type.__name__ if isinstance(json_type, type) else str(json_type)
