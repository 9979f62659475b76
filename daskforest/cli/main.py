"""The entry point: the signature and examples of each command, and the conversion of errors to one line.

A command's docstring is its help text. It imports its implementation only when it runs, so `--help` loads no
numerical library.
"""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from daskforest.cli.help import PROGRAM_NAME, DocumentedCommand, DocumentedGroup
from daskforest.cli.options import (
    CommandFunction,
    DataArgument,
    ExactOption,
    ExecutionOptions,
    ExplainOptions,
    InputFormatOptions,
    JsonOption,
    LearnerOptions,
    ModelArgument,
    PredictOptions,
    TableOptions,
    TargetOptions,
    TrustOption,
    TuneOptions,
    expand_option_groups,
)
from daskforest.core.errors import DaskforestError
from daskforest.core.version import VERSION

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SIGNAL_EXIT_STATUS_BASE = 128  # as in shells, the exit status after a signal is this plus the signal's number

_TRAIN_EXAMPLE = "daskforest train train.csv --target churned --model model.zarr"
_PREDICT_EXAMPLE = "daskforest predict model.zarr test.csv --output predictions.csv"

app = typer.Typer(
    cls=DocumentedGroup,
    epilog=f"{_TRAIN_EXAMPLE}\n{_PREDICT_EXAMPLE}",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _register_command(*examples: str) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds a command to `app`. Its `--help` shows `examples`, which are command lines."""

    def register(command: CommandFunction) -> CommandFunction:
        return app.command(cls=DocumentedCommand, epilog="\n".join(examples))(expand_option_groups(command))

    return register


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Train random forests on tables of any size. Run "daskforest COMMAND --help" for the options of a command."""
    if version:
        typer.echo(f"{PROGRAM_NAME} {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit


@_register_command(
    _TRAIN_EXAMPLE,
    "daskforest train train.csv --target churned --model model.zarr --learner boosting --memory 2GB",
)
def train(
    data_paths: DataArgument,
    model_path: Annotated[str, Option("--model", metavar="OUT", help="The path at which to save the model.")],
    table_options: TableOptions,
    learner_options: LearnerOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    out_of_bag: Annotated[bool, Option("--oob", help="Print out-of-bag scores.")] = False,
) -> None:
    """Train a model on tables or a store, and save it."""
    from daskforest.cli.commands.training import run_train

    run_train(data_paths, model_path, table_options, learner_options, format_options, execution, out_of_bag=out_of_bag)


@_register_command(
    "daskforest tune train.csv --target churned --model model.zarr",
    "daskforest tune train.csv --target churned --grid max_depth=8,12,None --results candidates.csv",
)
def tune(
    data_paths: DataArgument,
    table_options: TableOptions,
    learner_options: LearnerOptions,
    tune_options: TuneOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    model_path: Annotated[str | None, Option("--model", metavar="OUT", help="Save the best model here.")] = None,
    results_path: Annotated[
        str | None, Option("--results", metavar="FILE", help="Write all candidates to a .csv or .parquet file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for the best parameters."""
    from daskforest.cli.commands.tuning import run_tune

    run_tune(
        data_paths,
        model_path,
        results_path,
        table_options,
        learner_options,
        tune_options,
        format_options,
        execution,
        as_json=as_json,
    )


@_register_command(
    _PREDICT_EXAMPLE,
    "daskforest predict model.zarr test.csv --output predictions.parquet --proba --keep customer_id",
)
def predict(
    model_path: ModelArgument,
    data_paths: DataArgument,
    output_path: Annotated[
        str, Option("--output", metavar="FILE", help="A .csv or .parquet file, or - for standard output.")
    ],
    predict_options: PredictOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
) -> None:
    """Predict each row, in the order of the input."""
    from daskforest.cli.commands.prediction import run_predict

    run_predict(model_path, data_paths, output_path, predict_options, format_options, execution)


@_register_command("daskforest evaluate model.zarr test.csv", "daskforest evaluate model.zarr test.csv --json")
def evaluate(
    model_path: ModelArgument,
    data_paths: DataArgument,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    as_json: JsonOption = False,
    trusted_types: TrustOption = None,
) -> None:
    """Score a model on rows whose target is known."""
    from daskforest.cli.commands.evaluation import run_evaluate

    run_evaluate(model_path, data_paths, target_options, format_options, execution, trusted_types, as_json=as_json)


@_register_command(
    "daskforest explain model.zarr test.csv",
    "daskforest explain model.zarr test.csv --method shap --output shap.parquet",
)
def explain(
    model_path: ModelArgument,
    data_paths: DataArgument,
    explain_options: ExplainOptions,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    output_path: Annotated[
        str | None,
        Option("--output", metavar="FILE", help="Write a .csv or .parquet file, or - for CSV on standard output."),
    ] = None,
    exact: ExactOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compute permutation importance, partial dependence or SHAP values."""
    from daskforest.cli.commands.explanation import run_explain

    run_explain(
        model_path,
        data_paths,
        output_path,
        explain_options,
        target_options,
        format_options,
        execution,
        disable_escaping=exact,
        as_json=as_json,
    )


@_register_command("daskforest report model.zarr test.csv --output report.html")
def report(
    model_path: ModelArgument,
    output_path: Annotated[str, Option("--output", metavar="FILE", help="The HTML file to write.")],
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    data_paths: Annotated[
        list[str] | None, Argument(metavar="[DATA...]", help="A test set, or the training table.")
    ] = None,
) -> None:
    """Write an HTML report on a model and its scores on a table."""
    from daskforest.cli.commands.reporting import run_report

    run_report(model_path, data_paths or [], output_path, target_options, format_options, execution)


@_register_command(
    "daskforest export model.zarr --output model.onnx",
    "daskforest export model.zarr --output model.xml --format pmml",
)
def export(
    model_path: ModelArgument,
    output_path: Annotated[str, Option("--output", metavar="FILE", help="A .onnx, .tl or .pmml file.")],
    format_name: Annotated[
        str | None, Option("--format", metavar="NAME", help="onnx, treelite or pmml. Default: by file extension.")
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The memory limit, such as 2GB.")] = None,
) -> None:
    """Convert a model to ONNX, Treelite or PMML."""
    from daskforest.cli.commands.exporting import run_export

    run_export(model_path, output_path, format_name, ExecutionOptions(memory=memory, threads=1))


@_register_command("daskforest ingest train.csv --target churned --store train.zarr")
def ingest(
    data_paths: DataArgument,
    store_path: Annotated[str, Option("--store", metavar="OUT", help="The path at which to write the store.")],
    table_options: TableOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    keep_raw: Annotated[
        bool, Option("--keep-raw", help="Also store raw numeric values, for local experts and oblique splits.")
    ] = False,
) -> None:
    """Bin tables into a store, for repeated training."""
    from daskforest.cli.commands.training import run_ingest

    run_ingest(data_paths, store_path, table_options, format_options, execution, keep_raw=keep_raw)


@_register_command("daskforest plan train.csv --target churned --trees 500 --memory 2GB")
def plan(
    data_paths: DataArgument,
    table_options: TableOptions,
    learner_options: LearnerOptions,
    format_options: InputFormatOptions,
    execution: ExecutionOptions,
    as_json: JsonOption = False,
) -> None:
    """Show the strategy and memory that train would use, without training."""
    from daskforest.cli.commands.training import run_plan

    run_plan(data_paths, table_options, learner_options, format_options, execution, as_json=as_json)


@_register_command("daskforest info model.zarr", "daskforest info train.zarr --json")
def info(
    path: Annotated[str, Argument(metavar="PATH", help="A model or a store.")], as_json: JsonOption = False
) -> None:
    """Verify a model or a store, and describe it."""
    from daskforest.cli.commands.inspection import run_info

    run_info(path, as_json=as_json)


@_register_command("daskforest migrate model.pkl --model model.zarr", "daskforest migrate old.pkl --pickle new.pkl")
def migrate(
    pickle_path: Annotated[str, Argument(metavar="OLD", help="A pickle or joblib file that daskforest 0.6.0 wrote.")],
    model_path: Annotated[
        str | None, Option("--model", metavar="OUT", help="Save the model of a single estimator at this path.")
    ] = None,
    output_path: Annotated[
        str | None,
        Option("--pickle", metavar="OUT", help="Write the whole object, such as a pipeline, to this pickle."),
    ] = None,
    trusted_names: Annotated[
        list[str] | None,
        Option(
            "--trust",
            metavar="NAME",
            help="Allow a class to be constructed with data from OLD, or a function to be referenced. Repeatable.",
        ),
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The memory limit for the model, such as 2GB.")] = None,
) -> None:
    """Convert a pickle of daskforest 0.6.0 to a saved model or a new pickle, without running the code in it."""
    from daskforest.cli.commands.migrate import run_migrate

    run_migrate(pickle_path, model_path, output_path, trusted_names or (), memory)


@_register_command("daskforest run job.yaml", "daskforest run job.yaml --workers 4 --memory 2GB")
def run(
    job_path: Annotated[str, Argument(metavar="JOB", help="A YAML job file.")], overrides: ExecutionOptions
) -> None:
    """Run the steps of a job that are not yet done, and write a run record."""
    from daskforest.jobs.executor import run_job

    run_job(job_path, overrides)


@_register_command("daskforest demo", "daskforest demo --rows 100000")
def demo(
    execution: ExecutionOptions,
    n_rows: Annotated[int, Option("--rows", metavar="N", help="The number of training rows.")] = 4_000_000,
) -> None:
    """Generate a table, train on it out of core, and score a test set."""
    from daskforest.cli.commands.demo import run_demo

    run_demo(n_rows, execution)


def _exit_with_error(message: str, exit_status: int = 1) -> NoReturn:
    line = "".join(character if character.isprintable() else " " for character in message)
    typer.echo(f"error: {line}", err=True)
    sys.exit(exit_status)


def _exit_on_signal(signal_number: int, _frame: object) -> NoReturn:
    """Raise SystemExit, so that scratch space and partial output are removed. A second signal is ignored meanwhile."""
    for termination_signal in _TERMINATION_SIGNALS:
        signal.signal(termination_signal, signal.SIG_IGN)
    sys.exit(_SIGNAL_EXIT_STATUS_BASE + signal_number)


def main() -> None:
    """Run the command in `sys.argv`, and exit. An error that the user can fix is printed without a traceback."""
    # Arrow's default pool retains tens of MB, which would count against --memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    for termination_signal in _TERMINATION_SIGNALS:
        if signal.getsignal(termination_signal) != signal.SIG_IGN:  # an ignored signal stays so, as nohup expects
            signal.signal(termination_signal, _exit_on_signal)
    try:
        sys.exit(app(prog_name=PROGRAM_NAME, standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except (DaskforestError, OSError) as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("out of memory; set --memory to a limit that this machine can provide")
    except Exception as error:
        from daskforest.core.paths import is_fsspec_error

        if not is_fsspec_error(error):
            raise
        _exit_with_error(f"cannot reach the storage: {error}")
