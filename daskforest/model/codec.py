"""Convert the components of a model to and from manifest values and named arrays, as docs/formats.md specifies.

The string literals are the file format. They must not change when a Python field is renamed. The decoders of
parameters check that each key is present, and the parameter classes validate the values.
"""

from typing import Any

from daskforest.core.dtypes import Array
from daskforest.core.json_values import to_json_value
from daskforest.core.params import BinningParams, LearnerParams
from daskforest.core.schema import Schema
from daskforest.model.artifacts import OutOfBagResiduals
from daskforest.model.metadata import ModelMetadata, TreeMetadata
from daskforest.model.oblique_splits import ObliqueSplits
from daskforest.model.rotation import Rotations
from daskforest.model.tree_params import TreeParams
from daskforest.store.container import ContainerReader
from daskforest.store.manifest import NUMBER, ManifestSection

POSITIVE_CLASS_FORMAT_VERSION = 6  # the first format version with that parameter

TREE_ARRAY_NAMES = ("splits", "leaves", "mixtures", "category_sets")  # in the order of the fields of `Tree`


def decode_learner_name(manifest: ManifestSection) -> str:
    """Return the registry name of the learner that reads this model.

    Several learners share the tree format, which records the name among its parameters. Any other model's "kind" is
    that name. Format versions 4 and 6 were first written without "kind".
    """
    keys = manifest.list_keys()
    if "growth" in keys:
        return str(manifest.get_section("growth").get_value("learner", str))
    if "experts" in keys:
        return "experts"
    return str(manifest.get_value("kind", str))


def encode_metadata(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the top-level manifest keys that every model has, except the schema."""
    values = metadata.params.to_manifest()
    values |= {"seed": metadata.seed, "n_rows": metadata.n_rows, "binning": encode_binning(metadata.binning)}
    if metadata.params.positive_class is not None:
        values["format_version"] = max(values.get("format_version", 1), POSITIVE_CLASS_FORMAT_VERSION)
    return dict(to_json_value(values))


def decode_metadata(manifest: ManifestSection, schema: Schema, params: LearnerParams) -> ModelMetadata:
    """Decode the keys of `encode_metadata`. The learner has already decoded `params`."""
    expected_kind = params.to_manifest()["kind"]
    kind = manifest.get_value("kind", str, default=expected_kind)
    if kind != expected_kind:
        raise ValueError(f"key 'kind' is {kind!r}; expected {expected_kind!r} for learner {params.learner!r}")
    schema.target.check_task(params.task)
    return ModelMetadata(
        schema=schema,
        params=params,
        seed=manifest.get_value("seed", int),
        n_rows=manifest.get_value("n_rows", int),
        binning=decode_binning(manifest.get_section("binning")),
    )


def encode_tree_scales(metadata: TreeMetadata) -> dict[str, Any]:
    """Return the top-level manifest keys that convert the integers in the leaves to outputs."""
    values: dict[str, Any] = {"scale_bits": metadata.scale_bits, "weight_bits": metadata.weight_bits}
    if metadata.params.is_additive:
        values["baseline"] = metadata.baseline
    return dict(to_json_value(values))


def decode_tree_metadata(manifest: ManifestSection, schema: Schema, params: TreeParams) -> TreeMetadata:
    """Return the metadata without its rotations and oblique splits, which are stored as arrays."""
    common_metadata = decode_metadata(manifest, schema, params)
    return TreeMetadata(
        schema=schema,
        params=params,
        seed=common_metadata.seed,
        n_rows=common_metadata.n_rows,
        binning=common_metadata.binning,
        scale_bits=manifest.get_value("scale_bits", int),
        weight_bits=manifest.get_value("weight_bits", int),
        baseline=tuple(map(float, manifest.get_tuple("baseline", NUMBER, default=()))),
    )


def encode_binning(binning: BinningParams) -> dict[str, Any]:
    """Return the manifest's "binning" object."""
    values = {
        "max_bins": binning.max_bins,
        "binning": binning.binning,
        "categorical_features": binning.categorical_features,
    }
    return dict(to_json_value(values))


def decode_binning(section: ManifestSection) -> BinningParams:
    """Decode the manifest's "binning" object, and reject unknown keys."""
    binning = BinningParams(
        max_bins=section.get_value("max_bins"),
        binning=section.get_value("binning"),
        categorical_features=section.get_value("categorical_features"),
    )
    section.reject_unknown_keys()
    return binning


def encode_rotations(rotations: Rotations) -> dict[str, Array]:
    """Return the arrays by their key in the manifest's "rotations". Their order is part of the model fingerprint."""
    return {
        "features": rotations.features,
        "gappy": rotations.missing_indicator_features,
        "values": rotations.bin_values,
        "matrices": rotations.matrices,
        "edges": rotations.edges,
    }


def decode_rotations(reader: ContainerReader) -> Rotations:
    """Read the flat arrays, and restore the shapes in the manifest's "rotations". The caller validates them."""
    shapes = ManifestSection(reader.manifest).get_section("rotations")

    def read_array(key: str) -> Array:
        return reader.read_array(f"rotation_{key}").reshape(shapes.get_tuple(key, int))

    rotations = Rotations(
        features=read_array("features"),
        missing_indicator_features=read_array("gappy"),
        bin_values=read_array("values"),
        matrices=read_array("matrices"),
        edges=read_array("edges"),
    )
    shapes.reject_unknown_keys()
    return rotations


def encode_oblique_splits(oblique_splits: ObliqueSplits) -> dict[str, Array]:
    """Return the arrays by Zarr array name. Their order is part of the model fingerprint."""
    return {
        "plane_starts": oblique_splits.term_offsets,
        "plane_columns": oblique_splits.columns,
        "plane_weights": oblique_splits.weights,
        "plane_thresholds": oblique_splits.thresholds,
    }


def decode_oblique_splits(reader: ContainerReader) -> ObliqueSplits:
    """Read the arrays of `encode_oblique_splits`. The caller validates them."""
    return ObliqueSplits(
        term_offsets=reader.read_array("plane_starts"),
        columns=reader.read_array("plane_columns"),
        weights=reader.read_array("plane_weights"),
        thresholds=reader.read_array("plane_thresholds"),
    )


def encode_residuals(residuals: OutOfBagResiduals) -> dict[str, Array]:
    """Return the arrays by Zarr array name, without those of an absent noise model."""
    arrays = {
        "residual_values": residuals.values,
        "residual_bounds": residuals.target_bounds,
        "residual_starts": residuals.tree_offsets,
        "residual_leaves": residuals.leaf_indices,
        "residual_rows": residuals.row_indices,
        "residual_noise_features": residuals.noise_features,
        "residual_noise_factors": residuals.noise_factors,
        "residual_noise_scales": residuals.noise_scales,
    }
    return {name: array for name, array in arrays.items() if array is not None}


def decode_residuals(reader: ContainerReader) -> OutOfBagResiduals:
    """Read the arrays of `encode_residuals`. The caller validates them."""

    def read_optional_array(name: str) -> Array | None:
        return reader.read_array(name) if name in reader.manifest["arrays"] else None

    return OutOfBagResiduals(
        values=reader.read_array("residual_values"),
        target_bounds=reader.read_array("residual_bounds"),
        tree_offsets=reader.read_array("residual_starts"),
        leaf_indices=reader.read_array("residual_leaves"),
        row_indices=reader.read_array("residual_rows"),
        noise_features=read_optional_array("residual_noise_features"),
        noise_factors=read_optional_array("residual_noise_factors"),
        noise_scales=read_optional_array("residual_noise_scales"),
    )
