"""Convert a pickle of daskforest 0.6.0 to a model.

The pickled objects are first encoded as 0.6.0 would have saved them, and then read and validated like any saved model.
So this module depends on two fixed formats, and on no class of the current release. The string literals are attribute
names of 0.6.0, most of which are also manifest keys and array names; docs/formats.md explains them.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from daskforest.api.serialization import deserialize_model
from daskforest.core.dtypes import Array
from daskforest.core.errors import StoreError
from daskforest.core.json_values import to_json_value
from daskforest.core.paths import LocationLike
from daskforest.estimators.legacy_budget import MigrationBudget
from daskforest.estimators.legacy_unpickler import (
    LegacyObject,
    parse_legacy_pickle,
    read_legacy_model,
    translate_migration_errors,
)
from daskforest.model.base import Model
from daskforest.store.memory_container import SerializedModel

_FORMAT_VERSION = 5  # the latest that 0.6.0 wrote; saving the model records the lowest version that it needs
_COPIES_PER_MODEL = 2  # encoding makes one, and reading another

_SCHEMA_ARRAYS = ("kinds", "columns", "edges", "edge_starts", "edge_residuals")
_TREE_ARRAYS = ("splits", "leaves", "mixtures", "category_sets")
_SPLIT_FIELDS = ("feature", "n_left", "rule")


def convert_legacy_pickle(path: LocationLike, budget_bytes: int, trusted: Collection[str] = ()) -> Model:
    """Return the validated model of the fitted estimator in a pickle or joblib file.

    `trusted` has the full names of further classes and functions that third-party experts may use. Raise StoreError if
    the file is invalid or names any other, and ResourceError if it is too large for `budget_bytes`.
    """
    root, global_names, budget = parse_legacy_pickle(path, budget_bytes)
    with translate_migration_errors(path):
        return convert_legacy_model(*read_legacy_model(root, global_names, trusted, budget), budget)


def convert_legacy_model(legacy_model: LegacyObject, binning: LegacyObject, budget: MigrationBudget) -> Model:
    """Return the validated model for the attributes `forest_` and `_binning` of an estimator of 0.6.0."""
    budget.charge_bytes(_COPIES_PER_MODEL * budget.measure_expanded_size((legacy_model, binning)))
    try:
        serialized_model = _LegacyModelEncoder(budget).encode_model(legacy_model, binning)
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise StoreError(f"its model is damaged, or is not from daskforest 0.6.0: {error!r}") from error
    return deserialize_model(serialized_model, "its model")


def _require_numeric_array(name: str, array: object) -> Array:
    """Return `array`. Check it before concatenation, which pads every string to the length of the longest."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or array.ndim == 0:
        raise ValueError(f"{name!r} is not an array of numbers")
    return array


def _select_attributes(source: LegacyObject, names: Collection[str], prefix: str = "") -> dict[str, Any]:
    return {prefix + name: source[name] for name in names}


def _get_tree_arrays(forest: LegacyObject) -> dict[str, Array]:
    """Return the arrays of a 0.6.0 `Forest`, with each split record as a row of three integers."""
    arrays = _select_attributes(forest["trees"], _TREE_ARRAYS)
    arrays["splits"] = np.column_stack([_require_numeric_array(name, arrays["splits"][name]) for name in _SPLIT_FIELDS])
    return {name: _require_numeric_array(name, array) for name, array in arrays.items()}


def _compute_output_offsets(metadata: LegacyObject) -> Array:
    """Return float64[n_outputs]: what a 0.6.0 `Recipe` adds to the raw predictions."""
    target = metadata["schema"]["target"]
    if metadata["growth"]["task"] == "regression":
        offsets = np.array(target["centers"], float)
    else:
        offsets = np.zeros(len(target["classes"]))
    return offsets.reshape(-1) + np.array(metadata["baseline"] or 0.0, float).reshape(-1)


def _is_third_party_candidate(candidate: object) -> bool:
    return not isinstance(candidate, str | Mapping)


class _LegacyModelEncoder:
    """Collects the manifest, arrays and third-party estimators of one model."""

    def __init__(self, budget: MigrationBudget) -> None:
        self._budget = budget
        self._manifest: dict[str, Any] = {"format_version": _FORMAT_VERSION}
        self._arrays: dict[str, Array] = {}
        self._objects: dict[str, list[object]] = {}

    def encode_model(self, model: LegacyObject, binning: LegacyObject) -> SerializedModel:
        """Encode a 0.6.0 `Forest` of any tree learner, or an `Ensemble` of local experts."""
        self._manifest["binning"] = binning.attributes
        if model.class_name == "Ensemble":
            self._encode_expert_mixture(model)
        else:
            self._encode_tree_ensemble(model)
        for name, array in self._arrays.items():
            _require_numeric_array(name, array)
        self._budget.charge_json_value(self._manifest)
        manifest = json.dumps(to_json_value(self._manifest), allow_nan=False)
        return {"manifest": manifest, "arrays": self._arrays, "objects": self._objects}

    def _encode_schema(self, schema: LegacyObject) -> None:
        classes = schema["target"]["classes"]
        values = _select_attributes(schema, ("names", "density", "levels", "pooled", "max_bins", "binning"))
        values["target"] = schema["target"].attributes | {
            "class_dtype": None if classes is None else classes.dtype.name
        }
        values["weights"] = None if schema["weights"] is None else schema["weights"].attributes
        values["spelling"] = schema["spelling"].attributes
        self._manifest["schema"] = values
        self._arrays |= _select_attributes(schema, _SCHEMA_ARRAYS)

    def _encode_tree_ensemble(self, forest: LegacyObject) -> None:
        metadata = forest["recipe"]
        self._encode_schema(metadata["schema"])
        self._manifest |= _select_attributes(metadata, ("seed", "n_rows", "scale_bits", "weight_bits", "baseline"))
        self._manifest["history"] = forest["notes"]["history"]
        self._arrays |= _get_tree_arrays(forest)
        self._arrays["starts"] = forest["starts"]

        params = dict(metadata["growth"].attributes)
        if isinstance(params["class_weight"], Mapping):  # JSON keys are strings, and class labels need not be
            params["class_weight"] = list(params["class_weight"].items())
        self._manifest["growth"] = params

        if metadata["rotations"] is None:
            del params["n_rotations"]
        else:
            arrays = _select_attributes(metadata["rotations"], ("features", "gappy", "values", "matrices", "edges"))
            self._manifest["rotations"] = {name: array.shape for name, array in arrays.items()}
            self._arrays |= {
                f"rotation_{name}": _require_numeric_array(name, array).reshape(-1) for name, array in arrays.items()
            }
        if metadata["planes"] is not None:
            names = ("starts", "columns", "weights", "thresholds")
            self._arrays |= _select_attributes(metadata["planes"], names, "plane_")
        residuals = forest["notes"]["residuals"]
        if residuals is not None:
            self._arrays |= _select_attributes(residuals, residuals.attributes, "residual_")

    def _add_flat_arrays(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        """Add arrays as local experts store them: flattened, with their shapes in the manifest."""
        for name, array in arrays.items():
            self._manifest.setdefault("shapes", {})[prefix + name] = array.shape
            self._arrays[prefix + name] = _require_numeric_array(name, array).reshape(-1)

    def _encode_expert_mixture(self, mixture: LegacyObject) -> None:
        regions = mixture["regions"]
        encoder_arrays = _select_attributes(regions["design"], ("centers", "factors", "gappy", "levels"))
        self._encode_schema(regions["design"]["schema"])
        self._encode_expert_params(mixture["settings"])
        self._manifest |= _select_attributes(mixture, ("seed", "n_rows"))
        self._add_flat_arrays("design_", encoder_arrays)
        self._add_flat_arrays("space_", regions["space"].attributes)
        self._add_flat_arrays("region_", {"centers": regions["centers"], "experts": mixture["expert_starts"]})
        if mixture["stack"] is not None:
            self._add_flat_arrays("stack_", mixture["stack"].attributes)
        if regions["tree"] is not None:
            self._encode_expert_forests("partition_", [regions["tree"]])
        n_encoded_columns = sum(len(encoder_arrays[name]) for name in ("centers", "gappy", "levels"))
        self._encode_experts(mixture["experts"], n_encoded_columns)

    def _encode_expert_params(self, settings: LegacyObject) -> None:
        params = dict(settings.attributes)
        params.pop("candidates", None)  # a cached property
        self._manifest["task"] = params.pop("task")
        is_list = isinstance(params["experts"], list | tuple)
        candidates = params["experts"] if is_list else [params["experts"]]
        descriptions = [
            {"outside": type(candidate).__name__} if _is_third_party_candidate(candidate) else candidate
            for candidate in candidates
        ]
        params["experts"] = descriptions if is_list else descriptions[0]
        self._manifest["experts"] = params
        self._objects["candidate_skops"] = list(filter(_is_third_party_candidate, candidates))

    def _encode_experts(self, experts: Sequence[LegacyObject], n_encoded_columns: int) -> None:
        self._budget.charge_bytes(_COPIES_PER_MODEL * len(experts) * (len(experts[0]["mean"]) + n_encoded_columns))
        output_masks = np.zeros((len(experts), len(experts[0]["mean"])), np.uint8)
        column_masks = np.zeros((len(experts), n_encoded_columns), np.uint8)
        coefficients = [np.empty((0, n_encoded_columns + 1))]
        forests = []
        estimators = self._objects["expert_skops"] = []
        for index, expert in enumerate(experts):
            output_masks[index, expert["outputs"]] = 1
            column_masks[index, expert["columns"]] = 1
            model = expert["model"]
            if isinstance(model, LegacyObject):
                forests.append(model)
            elif isinstance(model, np.ndarray):
                coefficients.append(_require_numeric_array("model", model))
            elif model is not None:
                estimators.append(model)
        properties = [(expert["n_rows"], expert["choice"], expert["model_bytes"]) for expert in experts]
        arrays = {
            "facts": np.array(properties, np.int64),
            "means": np.array([expert["mean"] for expert in experts], float),
            "bounds": np.array([expert["bounds"] for expert in experts], float),
            "losses": np.array([expert["losses"] for expert in experts], float),
            "outputs": output_masks,
            "columns": column_masks,
            "coefficients": np.concatenate(coefficients),
        }
        self._add_flat_arrays("expert_", arrays)
        if forests:
            self._encode_expert_forests("expert_", forests)

    def _encode_expert_forests(self, prefix: str, forests: Sequence[LegacyObject]) -> None:
        """Concatenate the trees of all `forests`, and record each forest's tree count and output scaling."""
        tree_arrays = list(map(_get_tree_arrays, forests))
        for name in _TREE_ARRAYS:
            self._arrays[prefix + name] = np.concatenate([arrays[name] for arrays in tree_arrays])
        tree_sizes = [np.diff(_require_numeric_array("starts", forest["starts"]), axis=0) for forest in forests]
        output_offsets = [_compute_output_offsets(forest["recipe"]) for forest in forests]
        properties = [
            (len(sizes), len(offsets), forest["recipe"]["scale_bits"])
            for forest, sizes, offsets in zip(forests, tree_sizes, output_offsets, strict=True)
        ]
        first_offsets = np.zeros((1, len(_TREE_ARRAYS)), np.int64)
        arrays = {
            "starts": np.concatenate([first_offsets, *tree_sizes]).cumsum(axis=0),
            "forests": np.array(properties, np.int64),
            "offsets": np.concatenate(output_offsets),
        }
        self._add_flat_arrays(prefix, arrays)
