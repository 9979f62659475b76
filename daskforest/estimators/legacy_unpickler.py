"""A restricted unpickler for the pickle and joblib files that daskforest 0.6.0 wrote.

A pickle is a program that imports *globals* (classes and functions) by name and calls them. This module never runs it:

1. `PickleParser` follows the opcodes, and records each global and each call as inert data.
2. The file is rejected if it names a global that is neither in the allowlists below nor trusted by the user.
3. `ValueBuilder` converts the records. An object in a daskforest model becomes a `LegacyObject`, and arrays are rebuilt
   from their bytes. A trusted third-party class is constructed with data from the file. A function is never called.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
from sklearn import feature_selection, metrics, model_selection
from sklearn.utils import all_estimators

from daskforest.core.errors import DaskforestError, StoreError
from daskforest.core.paths import LocationLike
from daskforest.estimators.legacy_budget import MigrationBudget
from daskforest.estimators.legacy_builders import BUILDERS, RANDOM_STATE
from daskforest.estimators.legacy_parser import PickledGlobal, PickledObject, PickleParser, read_content

_LEGACY_SEARCH = "daskforest.estimators.search.ForestSearch"
LEGACY_ESTIMATORS = {
    f"daskforest.estimators.{prefix}{task}"
    for task in ("Classifier", "Regressor")
    for prefix in (
        "boosting.GradientBoosting",
        "experts.LocalExperts",
        "forests.ExtraTrees",
        "forests.RandomForest",
        "rotations.RandomRotation",
        "trees.DecisionTree",
    )
} | {"daskforest.estimators.evolved.EvolvedTreeClassifier", _LEGACY_SEARCH}

# The classes inside a model of 0.6.0, with the names of the positional arguments that they were pickled with.
_LEGACY_CLASSES = {
    "daskforest.core.layout.Tree": "splits leaves mixtures category_sets",
    "daskforest.core.learners.Boosting": "",
    "daskforest.core.learners.Evolution": "",
    "daskforest.core.params.Binning": "",
    "daskforest.core.params.Growth": "",
    "daskforest.core.schema.Schema": "",
    "daskforest.core.schema.Spelling": "",
    "daskforest.core.schema.Target": "",
    "daskforest.core.schema.Weights": "",
    "daskforest.experts.design.Design": "",
    "daskforest.experts.ensemble.Ensemble": "settings seed n_rows regions expert_starts experts stack",
    "daskforest.experts.ensemble.Stack": "neighbours weights",
    "daskforest.experts.expert.Expert": "n_rows mean bounds outputs columns losses choice model model_bytes",
    "daskforest.experts.regions.Regions": "",
    "daskforest.experts.regions.Space": "columns factors projection",
    "daskforest.experts.settings.Linear": "alpha",
    "daskforest.experts.settings.Settings": "",
    "daskforest.kernels.experts.design.Expansion": "centers factors gappy categories slot_starts slots",
    "daskforest.model.forest.Forest": "recipe trees starts notes",
    "daskforest.model.notes.Notes": "residuals history",
    "daskforest.model.notes.Residuals": "values bounds starts leaves rows",
    "daskforest.model.planes.Planes": "",
    "daskforest.model.recipe.Recipe": "",
    "daskforest.model.rotation.Rotations": "",
}

# These occur as arguments that the builders ignore.
_IGNORED_GLOBALS = {
    "numpy.ma.MaskedArray",
    "numpy.memmap",
    "numpy.ndarray",
    "numpy.random._mt19937.MT19937",
    "numpy.random._pickle.__bit_generator_ctor",
    "numpy.random.bit_generator.SeedSequence",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence",
    "pandas.Index",
    "pandas.core.indexes.base.Index",
}

# The classes, other than estimators and splitters, that occur in scikit-learn's pipelines and searches.
_SKLEARN_HELPER_CLASSES = {
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.metrics._scorer._MultimetricScorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.utils._bunch.Bunch",
}

# A third-party estimator may refer to these, as in `dtype=np.float64` or `func=np.log1p`. They are never called.
_REFERENCE_GLOBALS: dict[str, object] = {
    **{f"builtins.{value.__name__}": value for value in (bool, int, float, str)},
    **{f"numpy.{value.__name__}": value for value in np.sctypeDict.values()},
    **{
        f"{module}.{name}": value
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc)
        for module in ("numpy", "numpy._core._multiarray_umath")
    },
}


@dataclass(frozen=True)
class LegacyObject:
    """The attributes of an instance of a class of daskforest 0.6.0."""

    class_name: str  # without its module
    attributes: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]


def parse_legacy_pickle(path: LocationLike, budget_bytes: int) -> tuple[Any, set[str], MigrationBudget]:
    """Return the parsed root of a file, the full names of its globals, and what is left of `budget_bytes`."""
    content = read_content(path, budget_bytes)
    budget = MigrationBudget(budget_bytes)
    with translate_migration_errors(path):
        parser = PickleParser(content, budget, lambda parsed: ValueBuilder((), budget).build_value(parsed))
        root = parser.parse_pickle()
        if {"pkgutil.resolve_name", "copyreg._reconstructor"} <= parser.global_names:  # see pickling.py
            raise StoreError("it was written by a later release than 0.6.0, so unpickle it in Python and call save()")
    return root, parser.global_names, budget


@contextmanager
def translate_migration_errors(path: LocationLike) -> Iterator[None]:
    """Add `path` to daskforest's errors, and convert any other error, except MemoryError, to StoreError."""
    try:
        yield
    except DaskforestError as error:
        raise type(error)(f"cannot migrate {path}: {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # a third-party class can raise anything
        raise StoreError(f"cannot migrate {path}: it is truncated or damaged: {error}") from error


def has_legacy_model(state: object) -> bool:
    """Return whether `state` is that of a fitted estimator of 0.6.0, or of a subclass, other than a search."""
    return isinstance(state, dict) and "forest_" in state and "_binning" in state


def has_legacy_search_results(state: object) -> bool:
    """Return whether `state` is that of a fitted `ForestSearch` of 0.6.0, or of a subclass."""
    return isinstance(state, dict) and "_holdout_share" in state and "n_trees_grown_" in state


def read_legacy_model(
    root: Any, global_names: set[str], trusted: Collection[str], budget: MigrationBudget
) -> tuple[LegacyObject, LegacyObject]:
    """Return the model and the binning parameters of a parsed estimator, or of a `ForestSearch`'s best estimator.

    The estimator's own class is not imported, so a subclass needs no trust.
    """
    estimator = _find_fitted_estimator(root)
    third_party_names = select_third_party_globals(global_names - {root.name, estimator.name}, trusted)
    builder = ValueBuilder(third_party_names, budget)
    return builder.build_value(estimator.state["forest_"]), builder.build_value(estimator.state["_binning"])


def _find_fitted_estimator(root: Any) -> PickledObject:
    is_object = isinstance(root, PickledObject)
    if is_object and has_legacy_model(root.state):
        return root
    if is_object and has_legacy_search_results(root.state) and "best_estimator_" in root.state:
        return _find_fitted_estimator(root.state["best_estimator_"])
    advice = "To convert the whole object, pass --pickle OUT instead of --model"
    if is_object and root.name in LEGACY_ESTIMATORS:
        raise StoreError(f"its {root.name.rpartition('.')[2]} has no fitted model. {advice}")
    type_name = root.name if is_object else type(root).__name__
    raise StoreError(f"it holds a {type_name}; expected an estimator of daskforest 0.6.0. {advice}")


@cache
def _list_sklearn_globals() -> set[str]:
    """Return the full names of scikit-learn's estimators, splitters, scorers and score functions."""
    values: list[Any] = [cls for _, cls in all_estimators()]
    values += [value for value in vars(model_selection).values() if hasattr(value, "get_n_splits")]
    for module in (metrics, feature_selection):
        values += [getattr(module, name) for name in module.__all__ if name.islower()]
    return {f"{value.__module__}.{value.__name__}" for value in values if callable(value)} | _SKLEARN_HELPER_CLASSES


def select_third_party_globals(names: set[str], trusted: Collection[str]) -> set[str]:
    """Return the `names` that may be imported. Raise StoreError if any is neither in an allowlist nor `trusted`."""
    allowlists = (LEGACY_ESTIMATORS, _LEGACY_CLASSES, _IGNORED_GLOBALS, _REFERENCE_GLOBALS, BUILDERS)
    third_party_names = names.difference(*allowlists)
    untrusted_names = third_party_names.difference(trusted)
    if any(name.startswith("sklearn.") for name in untrusted_names):  # listing them imports all of scikit-learn
        untrusted_names -= _list_sklearn_globals()
    if untrusted_names:
        raise StoreError(
            f"it names classes or functions that are not trusted: {', '.join(sorted(untrusted_names))}. "
            "If you trust its source, pass each as --trust. A trusted class is imported and constructed with data "
            "from the file; a trusted function is imported, but never called"
        )
    return third_party_names


class ValueBuilder:
    """Converts the output of `PickleParser` to values."""

    def __init__(self, third_party_names: Collection[str], budget: MigrationBudget) -> None:
        """`third_party_names` are the only globals that are imported."""
        self._third_party_names = third_party_names
        self._budget = budget
        self._values_by_id: dict[int, Any] = {}  # so that a shared object is converted once

    def build_value(self, parsed: Any) -> Any:
        """Convert a parsed value recursively. A reference cycle raises RecursionError."""
        if isinstance(parsed, PickledGlobal):
            return self._resolve_global(parsed)
        if not isinstance(parsed, PickledObject | dict | list | tuple | set | frozenset):
            return parsed
        if id(parsed) not in self._values_by_id:
            if isinstance(parsed, PickledObject):
                value = self._build_object(parsed)
            elif isinstance(parsed, dict):
                value = {self.build_value(key): self.build_value(item) for key, item in parsed.items()}
            else:
                value = type(parsed)(map(self.build_value, parsed))
            self._values_by_id[id(parsed)] = value
        return self._values_by_id[id(parsed)]

    def _resolve_global(self, parsed: PickledGlobal) -> Any:
        if parsed.name not in self._third_party_names:
            return _REFERENCE_GLOBALS.get(parsed.name, parsed)
        try:
            return resolve_name(parsed.name)
        except (ImportError, AttributeError) as error:
            raise StoreError(
                f"the trusted name {parsed.name} cannot be imported: {error}. Install its module, or add its directory "
                "to PYTHONPATH"
            ) from error

    def _build_object(self, parsed: PickledObject) -> Any:
        name = parsed.name
        if name == RANDOM_STATE:  # its argument is a generator, whose state it repeats
            return self._call_builder(name, (), self.build_value(parsed.state))
        if name in BUILDERS:
            return self._call_builder(name, self.build_value(parsed.arguments), self.build_value(parsed.state))
        if name in _LEGACY_CLASSES:
            attributes = dict(zip(_LEGACY_CLASSES[name].split(), self.build_value(parsed.arguments), strict=True))
            return LegacyObject(name.rpartition(".")[2], attributes | (self._build_state(parsed) or {}))
        return self._build_instance(parsed)

    def _call_builder(self, name: str, arguments: Any, state: Any) -> Any:
        self._budget.charge_bytes(sum(map(self._budget.measure_expanded_size, (arguments, state))))
        return BUILDERS[name](arguments, state)

    def _build_state(self, parsed: PickledObject) -> Any:
        """Return the state of an object, and charge for the shallow copy that the object makes of it."""
        state = self.build_value(parsed.state)
        self._budget.charge_bytes(sys.getsizeof(state))
        return state

    def _resolve_class(self, name: str) -> Any:
        cls = self._resolve_global(PickledGlobal(name))
        if isinstance(cls, PickledGlobal) or name in _REFERENCE_GLOBALS:
            raise StoreError(f"it holds a {name}, which cannot be converted")
        if not isinstance(cls, type):
            raise StoreError(f"it calls {name}, which is not a class; a function is never called, even with --trust")
        return cls

    def _build_instance(self, parsed: PickledObject) -> Any:
        cls = self._resolve_class(parsed.name)
        arguments = self.build_value(parsed.arguments)
        state = self._build_state(parsed)
        self._budget.charge_bytes(self._budget.measure_expanded_size(arguments))
        self._budget.check_available(self._budget.measure_expanded_size(state))
        instance = cls(*arguments) if parsed.is_call else cls.__new__(cls, *arguments)
        for element in self.build_value(parsed.elements):
            instance.append(element)
        for key, item in self.build_value(parsed.items).items():
            instance[key] = item
        if state is not None:
            set_instance_state(instance, state)
        return instance


def set_instance_state(instance: Any, state: Any) -> None:
    """Set the state of an instance as pickle does. Raise StoreError if an attribute would replace a special method."""
    if hasattr(type(instance), "__setstate__"):
        type(instance).__setstate__(instance, state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(instance).update(attributes)
        for name, value in slots.items():
            setattr(instance, name, value)
    for name, value in getattr(instance, "__dict__", {}).items():
        if name.startswith(("__reduce", "__getstate", "__getnewargs")) and callable(value):  # pickling would call it
            raise StoreError(f"its {type(instance).__name__} replaces the method {name}")
