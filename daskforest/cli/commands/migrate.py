"""The migrate command, which converts a pickle of daskforest 0.6.0 to a saved model or a new pickle."""

from collections.abc import Sequence
from pathlib import Path

from daskforest.api.models import save_model
from daskforest.cli.console import print_fields
from daskforest.core.errors import ParameterError
from daskforest.core.paths import format_location, resolve_location
from daskforest.estimators.migration import convert_legacy_pickle
from daskforest.estimators.pickle_migration import migrate_pickle
from daskforest.runtime.memory import parse_memory_size
from daskforest.runtime.resources import compute_default_budget
from daskforest.store.container import check_replaceable


def run_migrate(
    pickle_path: str, model_path: str | None, output_path: str | None, trusted: Sequence[str], memory: str | None
) -> None:
    """Convert `pickle_path` to a saved model at `model_path`, or to a pickle at `output_path`."""
    budget_bytes = parse_memory_size("--memory", memory) or compute_default_budget()
    if model_path is not None and output_path is None:
        _write_model(pickle_path, model_path, budget_bytes, trusted)
    elif output_path is not None and model_path is None:
        if _is_same_file(pickle_path, output_path):
            raise ParameterError(f"--pickle {output_path} is the file to convert; expected another path")
        migrate_pickle(pickle_path, output_path, budget_bytes, trusted)
        print_fields({"pickle": output_path})
    else:
        raise ParameterError("migrate needs exactly one of --model and --pickle")


def _is_same_file(first_path: str, second_path: str) -> bool:
    first = resolve_location(first_path)
    second = resolve_location(second_path)
    if isinstance(first, Path) and isinstance(second, Path) and first.exists() and second.exists():
        return first.samefile(second)  # a file system may ignore letter case
    return format_location(first) == format_location(second)


def _write_model(pickle_path: str, model_path: str, budget_bytes: int, trusted: Sequence[str]) -> None:
    """Save the model, and print its learner and fingerprint."""
    check_replaceable(model_path, "model")
    model = convert_legacy_pickle(pickle_path, budget_bytes, trusted)
    save_model(model_path, model)
    fields = {"model": model_path, "learner": model.metadata.params.learner, "fingerprint": model.fingerprint()}
    print_fields(fields)
