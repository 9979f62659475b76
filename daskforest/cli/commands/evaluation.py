"""The evaluate command.

Scores on training rows are optimistic, so the command reports the table's *overlap* with the training data. If the
table is the training data of a model with bootstrap samples, it adds out-of-bag scores.
"""

import logging
from contextlib import ExitStack

from daskforest.cli.console import Scores, print_json, print_scores
from daskforest.cli.options import InputFormatOptions, TargetOptions
from daskforest.cli.saved_model import open_model_input, open_saved_model
from daskforest.cli.settings import Execution, build_file_options
from daskforest.core.errors import DataError, ResourceError
from daskforest.engine.evaluate import evaluate_model
from daskforest.engine.overlap import TrainingOverlap
from daskforest.explain.context import ExplanationContext
from daskforest.explain.scoring import score_all_rows
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.source import Source
from daskforest.runtime.runner import Runner

logger = logging.getLogger(__name__)


def run_evaluate(
    model_path: str,
    data_paths: list[str],
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    trusted_types: list[str] | None = None,
    *,
    as_json: bool = False,
) -> Scores:
    """Print the scores, and return them."""
    build_file_options(format_options)  # raises before any cluster starts
    with open_saved_model(model_path, execution, trusted_types or ()) as (model, runner):
        resolve_positive_index(model.metadata, target_options.positive_class)  # raises before the table is parsed
        with open_model_input(model, data_paths, target_options, format_options, runner) as source:
            scores, overlap = evaluate_model(model, source, runner, target_options.positive_class)
            out_of_bag_scores = None
            if isinstance(model, TreeEnsemble) and _needs_bootstrap_replay(model, overlap):
                overlap, out_of_bag_scores = _replay_bootstrap(
                    model, source, overlap, data_paths, target_options, format_options, runner
                )
        _log_warnings(scores, overlap)
    scores["training_data"] = overlap.is_training_data
    scores["training_overlap"] = overlap.fraction
    scores["out_of_bag"] = out_of_bag_scores
    if as_json:
        print_json(scores)
    else:
        print_scores(scores)
    return scores


def _needs_bootstrap_replay(ensemble: TreeEnsemble, overlap: TrainingOverlap) -> bool:
    """Return whether redrawing the bootstrap samples could identify the training data or add out-of-bag scores."""
    if overlap.is_training_data is None:  # undecided
        return True
    return overlap.is_training_data and ensemble.metadata.params.bootstrap


def _replay_bootstrap(
    ensemble: TreeEnsemble,
    source: Source,
    overlap: TrainingOverlap,
    data_paths: list[str],
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    runner: Runner,
) -> tuple[TrainingOverlap, Scores | None]:
    """Return the updated overlap, and any out-of-bag scores. A failure is only logged: the other scores are valid."""
    out_of_bag_scores = None
    try:
        with ExitStack() as stack:
            # The bootstrap samples depend on the training weights, so reopen the table if `source` omits them.
            if ensemble.metadata.schema.weights is not None and not source.has_weights:
                weighted_input = open_model_input(
                    ensemble, data_paths, target_options, format_options, runner, uses_training_weights=True
                )
                source = stack.enter_context(weighted_input)
            context = ExplanationContext(ensemble, source, runner.cpu_runner, None)
            if context.overlap.is_training_data:
                overlap = context.overlap
            if context.bootstrap_replay is not None:
                is_weighted = target_options.weight is not None
                out_of_bag_scores = score_all_rows(context, target_options.positive_class, is_weighted).compute()
    except (DataError, ResourceError) as error:
        logger.warning("There are no out-of-bag scores: %s", error)
    return overlap, out_of_bag_scores


def _log_warnings(scores: Scores, overlap: TrainingOverlap) -> None:
    unknown_class_fraction = scores.get("unknown_class_share")
    if unknown_class_fraction:
        logger.warning(
            "%.3g%% of the rows have a label that is not a class of the model, and count as misclassified",
            100 * unknown_class_fraction,
        )
    overlap_warning = overlap.format_warning()
    if overlap_warning is not None:
        logger.warning(overlap_warning)
