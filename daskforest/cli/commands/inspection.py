"""The info command.

Its result is a mapping of *fields*. With `as_json`, their values are structured and complete; otherwise they are short
lines of text.
"""

import numpy as np
import typer

from daskforest.api.models import get_model_learner, open_model
from daskforest.cli.console import print_fields, print_json
from daskforest.cli.describe import describe_columns, describe_task, format_fields_for_display
from daskforest.core.errors import StoreError
from daskforest.core.params import TaskType
from daskforest.core.paths import resolve_location
from daskforest.core.schema import ColumnType, Schema
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.base import Model
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.report.rules import format_rules
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import count_blocks
from daskforest.store.container import ContainerReader, read_content_type, reject_pickle_file

_MAX_TEXT_IMPORTANCES = 5
_MAX_JSON_IMPORTANCES = 10_000


def run_info(path: str, *, as_json: bool) -> None:
    """Describe a model or a store. All of it is read, so damage raises StoreError."""
    content_type = read_content_type(path)
    if content_type is None:
        reject_pickle_file(path)
        if resolve_location(path).exists():
            raise StoreError(f"{path} is not a daskforest model or store")
        raise StoreError(f"no such model or store: {path}")
    reader = ContainerReader(path, "store" if content_type == "store" else "model")
    fields: dict[str, object] = {
        "content": content_type,
        "format_version": reader.manifest["format_version"],
        "disk_bytes": reader.count_stored_bytes(),
    }
    rules = None
    if content_type == "store":
        fields |= _describe_store(BinnedStore(path), as_json)
    else:
        model = open_model(path, trusted=None)
        fields |= _describe_model(model, as_json)
        if isinstance(model, TreeEnsemble) and get_model_learner(model).capabilities.rules:
            rules = format_rules(model, exact=as_json)

    if as_json:
        print_json(fields if rules is None else fields | {"rules": rules})
        return
    print_fields(format_fields_for_display(fields))
    if rules:
        typer.echo("\n".join(["", *rules]))


def _describe_store(store: BinnedStore, as_json: bool) -> dict[str, object]:
    n_blocks = count_blocks(store)
    read_block = store.read_raw_block if store.has_raw_values else store.read_block
    for block_index in range(n_blocks):
        read_block(block_index)  # verifies the checksums
    return {
        "rows": store.n_rows,
        "blocks": n_blocks,
        "raw_values": store.has_raw_values,
        **_describe_schema(store.schema, store.schema.target.infer_task(), as_json),
    }


def _describe_model(model: Model, as_json: bool) -> dict[str, object]:
    metadata = model.metadata
    fields = {"rows": metadata.n_rows, **_describe_schema(metadata.schema, metadata.params.task, as_json)}
    positive_index = resolve_positive_index(metadata)
    if positive_index is not None:
        fields["positive_class"] = metadata.classes.tolist()[positive_index]
    fields["seed"] = metadata.seed
    for name, value in get_model_learner(model).describe_model(model).items():
        if isinstance(value, dict) and not as_json:
            value = ", ".join(f"{key}={item}" for key, item in value.items())
        fields[name] = value
    # The splits of rotated trees mix all columns, so they have no importance per column.
    if isinstance(model, TreeEnsemble) and model.metadata.rotations is None:
        fields["importances"] = _describe_importances(model, as_json)
    fields["fingerprint"] = model.fingerprint()
    return fields


def _describe_schema(schema: Schema, task: TaskType, as_json: bool) -> dict[str, object]:
    binning_fields = {"features": schema.n_columns, "max_bins": schema.max_bins, "binning": schema.binning}
    if not as_json:
        return {"task": describe_task(schema, task), **binning_fields, **describe_columns(schema)}
    target = schema.target
    classes = None if target.classes is None or task == "regression" else target.classes.tolist()
    column_types = {
        name: ColumnType(column_type).name.lower()
        for name, column_type in zip(schema.column_names or (), schema.column_types, strict=False)
    }
    return {"task": task, "targets": target.names, "classes": classes, **binning_fields, "columns": column_types}


def _describe_importances(ensemble: TreeEnsemble, as_json: bool) -> dict[str, float] | str:
    """Return the largest impurity-based importances, in decreasing order."""
    schema = ensemble.metadata.schema
    max_count = _MAX_JSON_IMPORTANCES if as_json else _MAX_TEXT_IMPORTANCES
    ranking = np.argsort(-ensemble.feature_importances, kind="stable")[:max_count]
    importances = {schema.get_column_name(index): float(ensemble.feature_importances[index]) for index in ranking}
    if as_json:
        return importances
    return ", ".join(f"{name} {importance:.3f}" for name, importance in importances.items())
