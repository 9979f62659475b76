"""The arguments and options that commands share.

An *option group* is a dataclass whose fields are options: the field `work_dir` is the option `--work-dir`, and also the
key `work_dir` of a job file. Renaming a field therefore changes the user interface.

This module imports nothing slow, because `--help` has to load it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from typing import Annotated

from typer import Argument, Option
from typer.models import OptionInfo

from daskforest.learners import BUILTIN_LEARNERS

CommandFunction = Callable[..., None]


def _create_option_factory(section: str) -> Callable[..., OptionInfo]:
    """Return a function that declares an option in that section of the help page. A flag has no `metavar`."""

    def create_option(metavar: str | None, help_text: str, *names: str) -> OptionInfo:
        return Option(*names, metavar=metavar, help=help_text, rich_help_panel=section)

    return create_option


_execution_option = _create_option_factory("Execution")
_format_option = _create_option_factory("Input format")
_table_option = _create_option_factory("Table")
_learner_option = _create_option_factory("Learner")
_search_option = _create_option_factory("Search")
_permutation_option = _create_option_factory("Permutation importance")
_dependence_option = _create_option_factory("Partial dependence")

_SCORING_HELP = (
    "The metric: accuracy, log_loss, roc_auc, pr_auc, r2 or rmse. Default: chosen by task and class balance."
)
_LEARNER_HELP = f"The algorithm: {', '.join(BUILTIN_LEARNERS)}."

DataArgument = Annotated[
    list[str], Argument(metavar="DATA...", help="CSV, Parquet or LIBSVM files, directories or globs.")
]
ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A saved model.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
KeepOption = Annotated[list[str] | None, Option(metavar="COL", help="Copy this column to the output. Repeatable.")]
ExactOption = Annotated[
    bool, Option("--exact", help="In CSV output, do not escape text that a spreadsheet would run as a formula.")
]
TrustOption = Annotated[
    list[str] | None,
    Option("--trust", metavar="TYPE", help="Allow this third-party type to be loaded from the model. Repeatable."),
]
PositiveClassOption = Annotated[
    str | None,
    _table_option("LABEL", "With two classes, the one that scores refer to. Default: 1, true or the rarer class."),
]


@dataclass
class ExecutionOptions:
    """The resources of a run. They never affect its result."""

    memory: Annotated[str | None, _execution_option("SIZE", "The memory limit per process, such as 2GB.")] = None
    threads: Annotated[int | None, _execution_option("N", "Threads per process. Default: all CPUs.")] = None
    workers: Annotated[int | None, _execution_option("N", "Start this many local worker processes.")] = None
    scheduler: Annotated[str | None, _execution_option("ADDRESS", "Connect to this Dask scheduler.")] = None
    work_dir: Annotated[str | None, _execution_option("DIRECTORY", "Scratch space, shared by all workers.")] = None
    device: Annotated[str | None, _execution_option("NAME", "cpu, or cuda for an NVIDIA GPU.")] = None


@dataclass
class InputFormatOptions:
    """How input files are parsed. The fields are those of `FileOptions`."""

    delimiter: Annotated[str | None, _format_option("CHAR", "The field delimiter. Default: detected.")] = None
    decimal: Annotated[str | None, _format_option("CHAR", "The decimal separator. Default: detected.")] = None
    encoding: Annotated[str | None, _format_option("NAME", "The text encoding. Default: detected.")] = None
    date_format: Annotated[str | None, _format_option("FORMAT", "The date format, such as %d/%m/%Y.")] = None
    na: Annotated[list[str] | None, _format_option("TEXT", "Read this text as a missing value. Repeatable.")] = None
    first_index: Annotated[int | None, _format_option("N", "The first column index in LIBSVM files: 0 or 1.")] = None
    header: Annotated[
        bool | None,
        _format_option(None, "Whether CSV files have a header row. Without one, the columns are named 0, 1, ..."),
    ] = None
    escape_char: Annotated[
        str | None, _format_option("CHAR", "The character that escapes a quote. Default: detected.")
    ] = None
    century_start: Annotated[
        int | None, _format_option("YEAR", "The earliest year that a two-digit year can denote.")
    ] = None
    case_sensitive: Annotated[
        bool, _format_option(None, "Distinguish labels and categories by letter case.", "--case-sensitive")
    ] = False
    skip_missing_target: Annotated[
        bool, _format_option(None, "Skip rows whose target is missing.", "--skip-missing-target")
    ] = False


@dataclass
class TableOptions:
    """The roles of a training table's columns, and the parameters that have no option of their own."""

    target: Annotated[list[str] | None, _table_option("COL", "The target column. Repeat it for several.")] = None
    weight: Annotated[str | None, _table_option("COL", "The column of row weights.")] = None
    task: Annotated[str | None, _table_option("TASK", "classification or regression. Default: inferred.", "--task")] = (
        None
    )
    categorical: Annotated[list[str] | None, _table_option("COL", "Treat this column as categorical. Repeatable.")] = (
        None
    )
    drop: Annotated[list[str] | None, _table_option("COL", "Exclude this column. Repeatable.")] = None
    settings: Annotated[
        list[str] | None, _table_option("NAME=VALUE", "Any other parameter, such as max_bins=64. Repeatable.", "--set")
    ] = None


@dataclass
class LearnerOptions:
    """The learner and its most common parameters."""

    learner: Annotated[str, _learner_option("NAME", _LEARNER_HELP)] = "forest"
    trees: Annotated[int | None, _learner_option("N", "The number of trees or boosting rounds. Default: 100.")] = None
    max_depth: Annotated[int | None, _learner_option("N", "The maximum tree depth. Default: unlimited.")] = None
    seed: Annotated[int, _learner_option("N", "The random seed. The same seed gives the same model.")] = 0
    positive_class: PositiveClassOption = None


@dataclass
class TuneOptions:
    """The candidates of a parameter search, and how they are validated."""

    grid: Annotated[
        list[str] | None, _search_option("NAME=VALUES", "Values to try, such as max_depth=8,12,None. Repeatable.")
    ] = None
    scoring: Annotated[str | None, _search_option("NAME", _SCORING_HELP)] = None
    validation: Annotated[
        str | None, _search_option("FRACTION", "The fraction of rows to hold out, or oob. Default: 0.2.")
    ] = None
    validation_data: Annotated[
        list[str] | None, _search_option("DATA", "Validate on these files instead. Repeatable.")
    ] = None
    validation_weight: Annotated[
        str | None, _search_option("COL", "The column of row weights in --validation-data.")
    ] = None
    tolerance: Annotated[
        float | None, _search_option("NUMBER", "The smallest score difference that matters. Default: 0.002.")
    ] = None
    prune: Annotated[bool, _search_option(None, "Whether to drop poor candidates early. Default: --prune.")] = True


@dataclass
class TargetOptions:
    """The columns that a saved model is scored against."""

    target: Annotated[list[str] | None, _table_option("COL", "The target column. Default: as in training.")] = None
    weight: Annotated[str | None, _table_option("COL", "The column of row weights.")] = None
    positive_class: PositiveClassOption = None


@dataclass
class PredictOptions:
    """The options of `predict`."""

    proba: Annotated[bool, Option("--proba", help="Add the probability of each class.")] = False
    quantiles: Annotated[
        list[str] | None, Option(metavar="FRACTIONS", help="Add these quantiles of a regression, such as 0.05,0.95.")
    ] = None
    keep: KeepOption = None
    exact: ExactOption = False
    trust: TrustOption = None


@dataclass
class ExplainOptions:
    """The options of `explain`. All but `method` default to None, so that an inapplicable one can be detected."""

    method: Annotated[str, Option(metavar="NAME", help="permutation, dependence or shap.")] = "permutation"
    column: Annotated[list[str] | None, Option(metavar="COL", help="Explain only this column. Repeatable.")] = None
    rows: Annotated[int | None, Option(metavar="N", help="Use this many rows, sampled evenly. Default: all.")] = None
    scoring: Annotated[str | None, _permutation_option("NAME", _SCORING_HELP)] = None
    repeats: Annotated[int | None, _permutation_option("N", "Permutations per column. Default: 5.")] = None
    seed: Annotated[int | None, _permutation_option("N", "The random seed of the permutations. Default: 0.")] = None
    oob: Annotated[
        bool | None, _permutation_option(None, "Whether to score out of bag. Default: if DATA is the training table.")
    ] = None
    points: Annotated[int | None, _dependence_option("N", "Grid points per column. Default: 20.")] = None
    keep: KeepOption = None


def expand_option_groups(command: CommandFunction) -> CommandFunction:
    """Return a wrapper of `command` whose signature has the fields of each option group in place of the group.

    Typer reads that signature. The wrapper collects the values into their dataclasses again.
    """
    group_types: dict[str, type] = {}  # by the name of `command`'s parameter
    flat_parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            group_types[name] = parameter.annotation
            flat_parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat_parameters.append(parameter)

    @wraps(command)
    def call_with_groups(**values: object) -> None:
        groups = {}
        for name, group_type in group_types.items():
            field_names = inspect.signature(group_type).parameters
            groups[name] = group_type(**{field_name: values.pop(field_name) for field_name in field_names})
        command(**values, **groups)

    # Only keyword-only parameters may have no default after one that has.
    keyword_parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    call_with_groups.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return call_with_groups
