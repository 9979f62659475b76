"""Expanding a parameter grid into candidates, and grouping the candidates that can share trees.

A *combination* maps each parameter of the grid to one of its values. The keys by which candidates are grouped are
strings, in which the count 1 differs from the fraction 1.0, and an unhashable value such as a dict is allowed.

- A *candidate* is the parameters of one model to score, and its *size* is its tree count.
- A *group* is the candidates that differ only in size.
- A *family* is the groups whose trees differ only in depth.
- A *cohort* is the groups that read the same bin indices and draw the same bootstrap samples.
"""

import difflib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskforest.api.registry import get_learner
from daskforest.core.errors import ParameterError
from daskforest.core.json_values import to_json_value
from daskforest.core.params import DEFAULT_MAX_BINS, BinningParams, TaskType, check_seed, validate_parameter
from daskforest.engine.tree_learner import TreeLearner
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.tree_params import TreeParams

ItemT = TypeVar("ItemT")
TreeReference = tuple[TreeEnsemble, int]  # an ensemble and the index of a tree in it

MAX_CANDIDATES = 10_000

_BINNING_NAMES = [binning_field.name for binning_field in fields(BinningParams)]


def get_searchable_learner(name: str) -> TreeLearner[TreeParams]:
    """Return the registered learner, or raise ParameterError if it does not support the search."""
    learner = get_learner(name)
    if not learner.capabilities.search:
        raise ParameterError(f"{learner.plural_name} cannot be searched or tuned; use GridSearchCV")
    assert isinstance(learner, TreeLearner)
    return learner


def get_searchable_parameters(learner_name: str) -> tuple[str, ...]:
    """Return the names that a grid for this learner can contain."""
    return (*get_learner(learner_name).params_type.get_parameter_names(), *_BINNING_NAMES, "random_state")


class SearchCandidate(NamedTuple):
    """One combination of the grid, completed with the fixed parameters."""

    grid_params: dict[str, Any]  # the combination
    learner_values: dict[str, Any]  # the learner's parameters that the grid or the user set
    learner_params: TreeParams  # `learner_values` after validation, with the defaults
    binning: BinningParams
    seed: int


@dataclass(eq=False)
class CandidateGroup:
    """Candidates that differ only in size, and their trees so far."""

    first_candidate: SearchCandidate
    # For each size that is neither scored nor pruned, the indices of its candidates in the grid.
    pending_indices_by_size: dict[int, list[int]]
    trees: list[TreeReference] = field(default_factory=list)
    max_scored_size: int = 0

    @property
    def pending_indices(self) -> list[int]:
        return list(chain.from_iterable(self.pending_indices_by_size.values()))

    @property
    def max_pending_size(self) -> int:
        """0 if no candidate is pending."""
        return max(self.pending_indices_by_size, default=0)

    @property
    def depth_limit(self) -> int:
        return self.first_candidate.learner_params.effective_max_depth

    @cached_property
    def family_key(self) -> str:
        return _compute_tree_key(self.first_candidate, ignores_depth=True)

    @cached_property
    def cohort_key(self) -> str:
        candidate = self.first_candidate
        params = candidate.learner_params
        sampling = (params.bootstrap, params.max_samples, params.class_weight)
        rotations = (params.n_rotations, params.n_estimators) if params.n_rotations else None
        return repr(
            to_json_value([candidate.binning.max_bins, candidate.seed, sampling, rotations, params.has_pruning])
        )


def group_by_key(items: Iterable[ItemT], key: Callable[[ItemT], Hashable]) -> list[list[ItemT]]:
    """Partition `items` by `key`, keeping the order of first occurrence."""
    groups: dict[Hashable, list[ItemT]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def split_into_families(groups: Iterable[CandidateGroup]) -> list[list[CandidateGroup]]:
    """Partition `groups` into lists whose trees differ only in depth."""
    return group_by_key(groups, lambda group: group.family_key)


def split_into_cohorts(groups: Iterable[CandidateGroup]) -> list[list[CandidateGroup]]:
    """Partition `groups` into lists that read the same bin indices and draw the same bootstrap samples."""
    return group_by_key(groups, lambda group: group.cohort_key)


def group_candidates(candidates: Mapping[int, SearchCandidate]) -> list[CandidateGroup]:
    """Group `candidates`, whose keys are their indices in the grid."""
    groups = []
    for indices in group_by_key(candidates, lambda index: _compute_tree_key(candidates[index], ignores_depth=False)):
        indices_by_size: dict[int, list[int]] = {}
        for index in indices:
            indices_by_size.setdefault(candidates[index].learner_params.n_estimators, []).append(index)
        groups.append(CandidateGroup(candidates[indices[0]], indices_by_size))
    return groups


def _compute_tree_key(candidate: SearchCandidate, ignores_depth: bool) -> str:
    """Return a key that is equal for candidates whose trees can be derived from each other's."""
    params = candidate.learner_params
    values = {params_field.name: getattr(params, params_field.name) for params_field in fields(params)}
    if not params.n_rotations:  # otherwise, each tree's rotation depends on the number of trees
        del values["n_estimators"]
    # Truncation does not give the shallower tree if that is pruned as a whole, or depends on the earlier trees.
    if ignores_depth and not params.has_pruning and not params.is_additive:
        del values["max_depth"]
    return repr(to_json_value([values, candidate.binning.max_bins, candidate.seed]))


def get_binning_key(binning: BinningParams) -> str:
    """Return a key that is equal for binnings that one table can serve by coarsening its bins."""
    return repr(to_json_value([binning.binning, binning.categorical_features]))


class SearchGrid:
    """The combinations to try, together with the parameters that are fixed."""

    def __init__(
        self,
        param_grid: object,
        fixed_values: Mapping[str, Any],
        learner_name: str,
        searchable_names: Sequence[str] = (),
    ) -> None:
        """Raise ParameterError for an invalid grid, binning or seed. `create_candidates` checks the other values.

        If `param_grid` is None, the learner's default grid varies the parameters that are not in `fixed_values`.
        `searchable_names` defaults to `get_searchable_parameters`.
        """
        self.learner = get_searchable_learner(learner_name)
        self._fixed_values = fixed_values
        self._is_default = param_grid is None
        self._combinations: list[dict[str, Any]] = [{}]
        if param_grid is not None:
            self._combinations = _expand_grid(param_grid, searchable_names or get_searchable_parameters(learner_name))
        for combination in self._combinations:
            self._create_binning(combination)
            check_seed("random_state", combination.get("random_state", 0))

    def _create_binning(self, combination: Mapping[str, Any]) -> BinningParams:
        values = {**self._fixed_values, **combination}
        return BinningParams(*(values.get(name) for name in _BINNING_NAMES))

    def list_table_binnings(self) -> list[BinningParams]:
        """Return each way in which the table must be binned, at the largest `max_bins` of its candidates."""
        binnings_by_table = group_by_key(map(self._create_binning, self._combinations), get_binning_key)
        return [self.learner.get_table_binning(_select_finest_binning(binnings)) for binnings in binnings_by_table]

    def create_candidates(self, task: TaskType, n_columns: int, seed: int) -> list[SearchCandidate]:
        """Return the candidates in the order of the grid. `seed` is for those that set no `random_state`."""
        combinations = self._expand_default_grid(task, n_columns) if self._is_default else self._combinations
        return [self._create_candidate(combination, task, seed) for combination in combinations]

    def _expand_default_grid(self, task: TaskType, n_columns: int) -> list[dict[str, Any]]:
        default_grid = self.learner.get_default_grid(task, n_columns)
        fixed_names = set(self._fixed_values)
        if "n_rotations" in fixed_names:  # candidates of different sizes would share no trees
            fixed_names.add("n_estimators")
        param_grid = {name: values for name, values in default_grid.items() if name not in fixed_names}
        return _expand_grid(param_grid, list(default_grid))

    def _create_candidate(self, combination: dict[str, Any], task: TaskType, seed: int) -> SearchCandidate:
        all_values = {**self._fixed_values, **combination}
        values = {name: value for name, value in all_values.items() if name not in _BINNING_NAMES}
        seed = int(values.pop("random_state", seed))
        params = self.learner.create_params(task, values)
        return SearchCandidate(combination, values, params, self._create_binning(combination), seed)


def _select_finest_binning(binnings: list[BinningParams]) -> BinningParams:
    bin_counts = [binning.max_bins for binning in binnings]
    max_bins = max(filter(None, bin_counts), default=0)
    if None not in bin_counts:
        return replace(binnings[0], max_bins=max_bins)
    if max_bins > DEFAULT_MAX_BINS:
        raise ParameterError(
            f"max_bins=None would mean the grid's largest max_bins, {max_bins}; write {DEFAULT_MAX_BINS} instead"
        )
    return replace(binnings[0], max_bins=None)


def _expand_grid(param_grid: Any, searchable_names: Sequence[str]) -> list[dict[str, Any]]:
    """Validate the user's grid, and list its combinations in the order of scikit-learn's ParameterGrid."""
    grids = [param_grid] if isinstance(param_grid, Mapping) else param_grid
    is_valid = isinstance(grids, Sequence) and len(grids) > 0 and all(isinstance(grid, Mapping) for grid in grids)
    validate_parameter("param_grid", param_grid, is_valid, "a dict of lists, or a list of such dicts")
    for grid in grids:
        for name, values in grid.items():
            _check_grid_entry(name, values, searchable_names)
    n_combinations = sum(math.prod(map(len, grid.values())) for grid in grids)
    if n_combinations > MAX_CANDIDATES:
        raise ParameterError(f"the grid has {n_combinations:,} combinations, and the limit is {MAX_CANDIDATES:,}")
    combinations = []
    for grid in grids:
        names = sorted(grid)
        combinations += [dict(zip(names, values, strict=True)) for values in product(*(grid[name] for name in names))]
    return combinations


def _check_grid_entry(name: object, values: Any, searchable_names: Sequence[str]) -> None:
    if name == "positive_class":
        raise ParameterError("'positive_class' cannot be searched, as it defines the score; set it to one value")
    if name not in searchable_names:
        similar_names = difflib.get_close_matches(str(name), searchable_names, n=1)
        if similar_names:
            raise ParameterError(f"{name!r} cannot be searched; did you mean {similar_names[0]}?")
        raise ParameterError(f"{name!r} cannot be searched; the parameters are {', '.join(searchable_names)}")
    is_list = values.ndim == 1 if isinstance(values, np.ndarray) else isinstance(values, list | tuple | range)
    validate_parameter(f"the grid's {name}", values, is_list and len(values) > 0, "a list of one value or more")
