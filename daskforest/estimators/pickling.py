"""Pickle estimators in a form that later releases can read.

A pickle names the estimator's public class, such as `daskforest:RandomForestClassifier`, and holds its attributes. A
fitted model is stored in the versioned model format, so no internal class is named. Equal estimators give equal bytes.
"""

import copy
import copyreg
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

import numpy as np

import daskforest
from daskforest.api.serialization import deserialize_model, serialize_model
from daskforest.model.base import Model

_MODELS_KEY = "_serialized_models"  # in the pickled state: each attribute that is a `Model`, by name


@dataclass(frozen=True)
class GlobalReference:
    """Unpickles as the class or function `name`, which has the form "module:attribute"."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def reduce_instance(class_reference: GlobalReference, state: object) -> tuple[Any, ...]:
    """Return the result of `__reduce__` for an instance that is created without `__init__`, and then given `state`."""
    # Every pickle of protocol 0 or 1 names this function, so Python keeps it. `copyreg.__newobj__` needs a real class.
    return copyreg._reconstructor, (class_reference, object, None), state  # type: ignore[attr-defined]


def create_pickled_state(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state for `PicklingMixin.__setstate__`, in which each model is serialized."""
    state = {}
    serialized_models = {}
    for name, value in sorted(attributes.items()):
        if isinstance(value, Model):
            serialized_models[name] = serialize_model(value)
        else:
            state[name] = value
    if serialized_models:
        state[_MODELS_KEY] = serialized_models
    return dict(_canonicalize_value(state))


class PicklingMixin:
    """Pickling and copying for estimators. It must precede `BaseEstimator` among the base classes."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Name a public class by its public path, because pickle would record the internal module that defines it."""
        name = type(self).__name__
        if name in daskforest.__all__ and getattr(daskforest, name) is type(self):
            return reduce_instance(GlobalReference(f"daskforest:{name}"), self.__getstate__())
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return create_pickled_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = vars(self)
        # A parameter that was added after the pickle was written takes its default.
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if parameter.default is not parameter.empty:
                attributes[name] = parameter.default
        attributes.update(state)
        for name, serialized_model in attributes.pop(_MODELS_KEY, {}).items():
            attributes[name] = deserialize_model(serialized_model)

    # Without these two methods, the copy module would serialize the model, and load one that is in a store.

    def __copy__(self) -> Self:
        estimator = object.__new__(type(self))
        vars(estimator).update(vars(self))
        return estimator

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        estimator = memo[id(self)] = object.__new__(type(self))
        vars(estimator).update(copy.deepcopy(vars(self), memo))
        return estimator


def _canonicalize_value(value: Any) -> Any:
    """Return an equal value in which equal strings, and equal numeric dtypes, are identical objects.

    Pickle writes a back reference for an object that it has already written, so its output depends on object identity.
    That differs between an estimator that was fitted and one that was loaded.
    """
    value_type = type(value)
    if value_type is str:
        return sys.intern(value)
    if value_type in (list, tuple):
        return value_type(map(_canonicalize_value, value))
    if value_type is dict:
        return {_canonicalize_value(key): _canonicalize_value(item) for key, item in value.items()}
    if value_type is np.ndarray and value.dtype.kind in "biuf":
        return value.view(np.dtype(value.dtype.str))
    return value
