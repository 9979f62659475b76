"""Opening a saved model, and a table to apply it to.

Each `open_*_model` function yields the model with a runner whose memory budget excludes it. A wrong path or a missing
capability is detected from the manifest, before any cluster starts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from daskforest.api.models import open_model, read_model_learner
from daskforest.cli.options import ExecutionOptions, InputFormatOptions, TargetOptions
from daskforest.cli.settings import Execution, build_file_options, open_cli_runner
from daskforest.core.errors import ParameterError
from daskforest.engine.learner import AnyLearner
from daskforest.model.base import Model
from daskforest.model.storage import load_if_fits
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source import Source
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.runner import Runner
from daskforest.store.container import ContainerReader


@contextmanager
def open_saved_model(
    model_path: str, execution: Execution, trusted_types: Sequence[str] = ()
) -> Iterator[tuple[Model, Runner]]:
    """Yield the model of any learner. Its trees, if it has any, are loaded if they fit the memory limit."""
    _read_learner(model_path)
    with open_cli_runner(execution) as runner:
        yield _load_model(model_path, runner, trusted_types)


@contextmanager
def open_explainable_model(
    model_path: str, execution: Execution, feature: str, trusted_types: Sequence[str] = ()
) -> Iterator[tuple[TreeEnsemble, Runner]]:
    """Yield a model whose learner has the `explain` capability, and a runner that uses the CPU only.

    `feature`, such as "reports", names the operation in the error for any other learner.
    """
    learner = _read_learner(model_path)
    learner.require_capability(learner.capabilities.explain, feature)
    with open_cli_runner(execution) as runner:
        model, model_runner = _load_model(model_path, runner, trusted_types)
        assert isinstance(model, TreeEnsemble)
        yield model, model_runner.cpu_runner


@contextmanager
def open_exportable_model(model_path: str, execution: Execution) -> Iterator[tuple[TreeEnsemble, Runner]]:
    """Yield a model whose learner has the `export` capability. Its trees stay in the store, to be streamed."""
    learner = _read_learner(model_path)
    learner.require_capability(learner.capabilities.export, "exports")
    with open_cli_runner(execution) as runner:
        model = open_model(model_path, runner.resources)
        assert isinstance(model, TreeEnsemble)
        yield model, runner.reserve_memory(model.__sizeof__())


def reject_cuda_option(execution: Execution, feature: str) -> None:
    """Raise ParameterError for `--device cuda`. A job's runner is accepted, as its GPU may be for other steps."""
    if isinstance(execution, ExecutionOptions):
        reject_unsupported_on_gpu(execution.device == "cuda", feature)


@contextmanager
def open_model_input(
    model: Model,
    data_paths: list[str],
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    runner: Runner,
    *,
    has_target: bool = True,
    uses_training_weights: bool = False,
) -> Iterator[Source]:
    """Yield the table, read with the model's schema.

    With `uses_training_weights`, --weight defaults to the weight column of training, if the table has it.
    """
    schema = model.metadata.schema
    target_names: Sequence[str] = ()
    if has_target:
        target_names = target_options.target or schema.target.names or ()
    training_weight_name = schema.weights.name if schema.weights and uses_training_weights else None
    request = ColumnRequest(
        target_names,
        target_options.weight or training_weight_name,
        schema=schema,
        is_weight_required=target_options.weight is not None,
    )
    with open_source(Inputs(data_paths, options=build_file_options(format_options)), request, runner) as source:
        if has_target and not source.has_target:
            raise ParameterError("this model does not record the name of its target column; specify it with --target")
        yield source


def _read_learner(model_path: str) -> AnyLearner:
    """Raise StoreError unless `model_path` is a model of a registered learner."""
    return read_model_learner(ContainerReader(model_path, "model"))


def _load_model(model_path: str, runner: Runner, trusted_types: Sequence[str]) -> tuple[Model, Runner]:
    """Unlike `api.models.load_model`, this makes no extra pass to verify trees that stay in the store."""
    model = load_if_fits(open_model(model_path, runner.resources, trusted_types), runner.resources.budget_bytes)
    return model, runner.reserve_memory(model.__sizeof__())
