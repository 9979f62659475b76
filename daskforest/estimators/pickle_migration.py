"""Convert a pickle of daskforest 0.6.0 to a new pickle of the whole object, such as a pipeline or a dict of estimators.

A class or function of the module `__main__` belongs to the user's script or notebook, and cannot be imported here. If
it is trusted, the new pickle refers to it by name, as the old one did.
"""

import pickle
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import daskforest
from daskforest.core.errors import StoreError
from daskforest.core.filesystem import open_atomic_write
from daskforest.core.paths import LocationLike, resolve_location
from daskforest.estimators.legacy_parser import PickledGlobal, PickledObject
from daskforest.estimators.legacy_unpickler import (
    LEGACY_ESTIMATORS,
    LegacyObject,
    ValueBuilder,
    has_legacy_model,
    has_legacy_search_results,
    parse_legacy_pickle,
    select_third_party_globals,
    set_instance_state,
    translate_migration_errors,
)
from daskforest.estimators.migration import convert_legacy_model
from daskforest.estimators.pickling import GlobalReference, PicklingMixin, create_pickled_state, reduce_instance
from daskforest.metrics.registry import get_metric

_SCRIPT_PREFIX = "__main__."
_COPIES_PER_ATTRIBUTE = 2  # pickling an estimator copies its attributes, and then writes them


def migrate_pickle(path: LocationLike, output_path: LocationLike, budget_bytes: int, trusted: Collection[str]) -> None:
    """Write the object in `path` to `output_path` atomically, with each estimator of 0.6.0 replaced by a current one.

    `convert_legacy_pickle` describes `budget_bytes`, `trusted` and the errors.
    """
    root, global_names, budget = parse_legacy_pickle(path, budget_bytes)
    with translate_migration_errors(path):
        value = _ObjectGraphBuilder(select_third_party_globals(global_names, trusted), budget).build_value(root)
    with open_atomic_write(resolve_location(output_path), durable=True) as file:
        try:
            _MigrationPickler(file).dump(value)
        except (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError, StoreError) as error:
            raise StoreError(f"cannot migrate {path}: its converted object cannot be pickled: {error}") from error


class _MigrationPickler(pickle.Pickler):
    """Rejects the placeholders of the restricted unpickler, which must not reach the user."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, LegacyObject):
            raise pickle.PicklingError(f"it holds daskforest's internal {value.class_name} outside a fitted estimator")
        if isinstance(value, PickledGlobal):
            raise pickle.PicklingError(f"it refers to {value.name}")
        return NotImplemented


@dataclass(eq=False)
class _ScriptInstance:
    """Unpickles as an instance of a class of `__main__`."""

    class_reference: GlobalReference
    state: Any
    is_estimator: bool  # a fitted subclass of a daskforest estimator

    def __reduce__(self) -> tuple[Any, ...]:
        state = create_pickled_state(self.state) if self.is_estimator else self.state
        return reduce_instance(self.class_reference, state)


class _ObjectGraphBuilder(ValueBuilder):
    """Also converts the estimators of 0.6.0, and the objects of `__main__`."""

    def _resolve_global(self, parsed: PickledGlobal) -> Any:
        if parsed.name in LEGACY_ESTIMATORS:
            return getattr(daskforest, parsed.name.rpartition(".")[2])
        if parsed.name.startswith(_SCRIPT_PREFIX):
            return GlobalReference("__main__:" + parsed.name.removeprefix(_SCRIPT_PREFIX))
        return super()._resolve_global(parsed)

    def _build_instance(self, parsed: PickledObject) -> Any:
        is_fitted = has_legacy_model(parsed.state) or has_legacy_search_results(parsed.state)
        if parsed.name.startswith(_SCRIPT_PREFIX):
            if parsed.is_call or parsed.arguments or parsed.items or parsed.elements:
                raise StoreError(f"it calls {parsed.name} or adds items to it, so that must be an importable class")
            state = self._build_estimator_state(parsed) if is_fitted else self._build_state(parsed)
            return _ScriptInstance(self._resolve_global(PickledGlobal(parsed.name)), state, is_fitted)
        cls = self._resolve_class(parsed.name)
        if not issubclass(cls, PicklingMixin):
            return super()._build_instance(parsed)
        estimator = object.__new__(cls)
        set_instance_state(estimator, self._build_estimator_state(parsed))
        return estimator

    def _build_estimator_state(self, parsed: PickledObject) -> dict[str, Any]:
        """Return the attributes that the current release has. `__setstate__` adds the parameters that 0.6.0 lacked."""
        state = dict(self._build_state(parsed))
        model = None
        if has_legacy_model(state):
            model = convert_legacy_model(state.pop("forest_"), state.pop("_binning"), self._budget)
        self._budget.charge_bytes(_COPIES_PER_ATTRIBUTE * self._budget.measure_expanded_size(state))
        if model is not None:
            state["forest_"] = model
        if has_legacy_search_results(state):
            _upgrade_search_state(state)
        return state


def _upgrade_search_state(state: dict[str, Any]) -> None:
    """Add the fitted attributes of `ForestSearch` that 0.6.0 lacked, with the values that its search used."""
    estimator = state.get("best_estimator_", state["estimator"])
    attributes = estimator.state if isinstance(estimator, _ScriptInstance) else vars(estimator)
    if "forest_" in attributes:
        is_regression = attributes["forest_"].metadata.params.is_regression
    else:
        is_regression = getattr(estimator, "_task", None) == "regression"
    state["scoring_"] = get_metric(state["scoring"] or ("r2" if is_regression else "accuracy")).name
    state["positive_class_"] = getattr(estimator, "positive_class_", None)
    state["_holdout_fraction"] = state.pop("_holdout_share")
