"""Converting the table and learner options to the arguments of `api.training`, before any rows are read.

A *setting* is one `--set NAME=VALUE`.
"""

import difflib
from typing import Any, cast

from daskforest.api.registry import get_learner, list_learner_names
from daskforest.api.training import TrainingConfig, check_config
from daskforest.cli.options import LearnerOptions, TableOptions
from daskforest.cli.settings import check_positive_integer, parse_value
from daskforest.core.errors import ParameterError
from daskforest.core.params import BinningParams, TaskType, check_seed, check_task, validate_parameter
from daskforest.model.tree_params import TreeParams
from daskforest.readers.files import find_files
from daskforest.readers.libsvm import is_libsvm
from daskforest.readers.selection import ColumnRequest
from daskforest.store.container import read_content_type

_BINNING_PARAMETER_NAMES = ("max_bins", "binning")
# Parameters of the Python API that --set rejects, because they have a dedicated option.
_OPTION_BY_PARAMETER = {
    "random_state": "--seed",
    "oob_score": "--oob",
    "learner": "--learner",
    "positive_class": "--positive-class",
    "sample_weight": "--weight",
    "n_jobs": "--threads",
    "memory_limit": "--memory",
    "work_dir": "--work-dir",
    "device": "--device",
    "categorical_features": "--categorical",
}


def parse_training_config(
    table_options: TableOptions, learner_options: LearnerOptions, out_of_bag: bool = False
) -> TrainingConfig:
    """Convert the options. Raise ParameterError for whatever can be rejected without reading data."""
    learner_names = list_learner_names()
    is_registered = learner_options.learner in learner_names
    validate_parameter("--learner", learner_options.learner, is_registered, " or ".join(learner_names))
    learner = get_learner(learner_options.learner)
    task = parse_task(table_options)
    binning, settings = parse_settings(table_options, learner.get_setting_names())
    check_seed("--seed", learner_options.seed)
    check_positive_integer("--trees", learner_options.trees)
    check_positive_integer("--max-depth", learner_options.max_depth)
    values = learner.convert_options(settings, learner_options.trees, learner_options.max_depth)
    if learner_options.positive_class is not None:
        values["positive_class"] = learner_options.positive_class
    if out_of_bag and not learner.capabilities.out_of_bag:
        raise ParameterError(
            f"--oob requires bootstrap sampling, which --learner {learner.name} does not use; "
            "evaluate on a validation set instead of out-of-bag rows"
        )
    config = TrainingConfig(
        learner.name, values, task, binning, learner_options.seed, out_of_bag=out_of_bag, loads_model=False
    )
    params = check_config(config)
    if out_of_bag and isinstance(params, TreeParams) and not params.bootstrap:
        raise ParameterError("--oob requires bootstrap sampling, but bootstrap is False; use --set bootstrap=true")
    return config


def parse_task(table_options: TableOptions) -> TaskType | None:
    """Return the validated value of --task, or None if the task is to be inferred."""
    check_task(table_options.task)
    return cast(TaskType | None, table_options.task)


def parse_settings(
    table_options: TableOptions, learner_setting_names: tuple[str, ...] = ()
) -> tuple[BinningParams, dict[str, Any]]:
    """Return the binning parameters, and the other settings, whose names must be in `learner_setting_names`."""
    known_names = _BINNING_PARAMETER_NAMES + learner_setting_names
    values = dict(_parse_setting(setting, known_names) for setting in table_options.settings or ())
    max_bins = values.pop("max_bins", None)
    binning_method = values.pop("binning", None)
    return BinningParams(max_bins, binning_method, table_options.categorical), values


def build_column_request(data_paths: list[str], table_options: TableOptions) -> ColumnRequest:
    """Return the columns to train on. Only a store or a LIBSVM file identifies its target without --target."""
    if not table_options.target and not any(map(read_content_type, data_paths)) and not is_libsvm_input(data_paths):
        raise ParameterError("name the column to predict with --target")
    return ColumnRequest(
        table_options.target or (), table_options.weight, table_options.categorical, table_options.drop or ()
    )


def is_libsvm_input(data_paths: list[str]) -> bool:
    """Return whether the first file is a LIBSVM file. Raise DataError if a path matches no file."""
    return is_libsvm(next(iter(find_files(data_paths))))


def _parse_setting(setting: str, known_names: tuple[str, ...]) -> tuple[str, Any]:
    name, separator, text = map(str.strip, setting.partition("="))
    validate_parameter("--set", setting, bool(separator), "NAME=VALUE")
    if name in _OPTION_BY_PARAMETER:
        raise ParameterError(f"set {name} with {_OPTION_BY_PARAMETER[name]}")
    if name not in known_names:
        raise ParameterError(f"unknown parameter {name!r}; {_suggest_parameter(name, known_names)}")
    return name, parse_value(text)


def _suggest_parameter(name: str, known_names: tuple[str, ...]) -> str:
    """A nested name, such as tree.max_depth, is compared with nested names, and a plain name with plain ones."""
    is_nested = "." in name
    candidates = [known_name for known_name in known_names if ("." in known_name) == is_nested] or list(known_names)
    matches = difflib.get_close_matches(name, candidates, n=1)
    return f"did you mean {matches[0]}?" if matches else f"the parameters are {', '.join(candidates)}"
