"""Many small things in few Zarr arrays. The kernels check no bounds, so all that is read back is checked."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from daskforest.core.dtypes import SPLIT_DTYPE, Array, Tree, allocate_tree
from daskforest.core.schema import Schema
from daskforest.learners.experts.external_estimators import deserialize_estimator, serialize_estimator
from daskforest.learners.experts.output_scaling import (
    OutputScaling,
    build_expert_ensemble,
    count_outputs,
    get_output_scaling,
)
from daskforest.model.codec import TREE_ARRAY_NAMES
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams
from daskforest.model.trees import compute_tree_offsets
from daskforest.store.arrays import AppendableArray
from daskforest.store.container import ArrayCursor, ContainerReader, StagedWrite
from daskforest.store.manifest import ManifestSection


def check_consistency(is_sound: Any) -> None:
    if not is_sound:
        raise ValueError("its parts do not match")


def write_flat_arrays(draft: StagedWrite, arrays: dict[str, Array]) -> None:
    """They are stored flat, since any of their dimensions may be 0."""
    for name, array in arrays.items():
        draft.manifest.setdefault("shapes", {})[name] = list(array.shape)
        draft.write_array(name, array.reshape(-1))


def read_checked_array(reader: ContainerReader, name: str, dtype: Any, *shape: int | None) -> Array:
    """Return an array of this type and shape, in which None stands for any size."""
    stored_shape = ManifestSection(reader.manifest).get_section("shapes").get_tuple(name, int)
    array = reader.read_array(name).reshape(stored_shape)
    check_consistency(array.dtype == dtype and array.ndim == len(shape))
    check_consistency(all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)))
    return array


def _put_joined(draft: StagedWrite, name: str, pieces: Iterable[Array], like: Array) -> list[int]:
    """Write pieces end to end with no copy of them all, and return where each ends."""
    array, ends = AppendableArray(draft.directory / name, like), []
    for piece in pieces:
        array.append(piece)
        ends.append(array.n_rows)
    array.close()
    return ends


def write_external_estimators(draft: StagedWrite, name: str, estimators: Sequence[Any]) -> None:
    if draft.embedded_objects is not None:
        draft.embedded_objects[name] = list(estimators)
    elif estimators:
        ends = _put_joined(draft, name, map(serialize_estimator, estimators), np.empty(0, np.uint8))
        write_flat_arrays(draft, {f"{name}_starts": np.array([0, *ends], np.int64)})


def read_external_estimators(reader: ContainerReader, name: str, trusted: Sequence[str] | None) -> Iterator[Any]:
    """Yield None for each if `trusted` is None. Asking for more than there are is an error."""
    if reader.embedded_objects is not None:
        yield from reader.embedded_objects[name]
        check_consistency(False)
    starts, cursor = read_checked_array(reader, f"{name}_starts", np.int64, None), ArrayCursor(reader, name)
    for start, stop in pairwise(starts.tolist()):
        check_consistency(0 <= start <= stop <= reader.open_array(name).shape[0])
        content = cursor.read_rows(start, stop)
        yield None if trusted is None else deserialize_estimator(content, trusted)
    check_consistency(False)


def _as_words(trees: Tree) -> list[Array]:
    return [trees.splits.view(np.uint32).reshape(-1, SPLIT_DTYPE.itemsize // 4), *trees[1:]]


def write_tree_ensembles(draft: StagedWrite, group: str, forests: Sequence[TreeEnsemble]) -> None:
    if not forests:
        return
    by_array = zip(*(_as_words(own.trees) for own in forests), strict=True)
    for name, pieces in zip(TREE_ARRAY_NAMES, by_array, strict=True):
        _put_joined(draft, f"{group}_{name}", pieces, pieces[0])
    scales = list(map(get_output_scaling, forests))
    arrays = {
        "starts": compute_tree_offsets([sizes for own in forests for sizes in np.diff(own.tree_offsets, axis=0)]),
        "forests": np.array([(len(own), *scale[:2]) for own, scale in zip(forests, scales, strict=True)], np.int64),
        "offsets": np.concatenate([scale.offsets for scale in scales]),
    }
    write_flat_arrays(draft, {f"{group}_{name}": array for name, array in arrays.items()})


def read_tree_ensembles(
    reader: ContainerReader, group: str, schema: Schema, growths: Sequence[TreeParams]
) -> Iterator[TreeEnsemble]:
    """Yield a forest for each of the `growths`."""
    facts = read_checked_array(reader, f"{group}_forests", np.int64, len(growths), 3)
    starts = read_checked_array(reader, f"{group}_starts", np.int64, int(facts[:, 0].sum()) + 1, len(TREE_ARRAY_NAMES))
    offsets, sizes = read_checked_array(reader, f"{group}_offsets", float, None), np.diff(starts, axis=0)
    arrays = [reader.read_array(f"{group}_{name}") for name in TREE_ARRAY_NAMES]
    for own, blank, end in zip(arrays, _as_words(allocate_tree(0, 0, 0, 0)), starts[-1], strict=True):
        check_consistency((own.dtype, own.shape) == (blank.dtype, (end, *blank.shape[1:])))
    check_consistency(
        facts[:, :2].min() > 0 and starts.min() >= 0 and sizes.min() >= 0 and (np.diff(sizes[:, :2]) == 1).all()
    )
    arrays[0] = arrays[0].reshape(-1).view(SPLIT_DTYPE)
    for growth, (n_trees, n_outputs, scale_bits) in zip(growths, facts.tolist(), strict=True):
        check_consistency(n_outputs <= count_outputs(schema) and abs(scale_bits) < 2**12 and n_trees < len(starts))
        trees = Tree(*(own[start:stop] for own, start, stop in zip(arrays, starts[0], starts[n_trees], strict=True)))
        scale = OutputScaling(n_outputs, scale_bits, offsets[:n_outputs])
        forest = build_expert_ensemble(schema, growth, scale, trees, starts[: n_trees + 1] - starts[0])
        check_consistency(
            all(forest.metadata.is_valid_tree(next(forest.iter_fragments(tree))) for tree in range(n_trees))
        )
        starts, offsets = starts[n_trees:], offsets[n_outputs:]
        yield forest
