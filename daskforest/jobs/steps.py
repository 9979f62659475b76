"""The step types of a job. Each runs one command, and inherits that command's option groups as its keys.

To add a step type, subclass `JobStep` and add it to `STEP_TYPES`.
"""

import json
from abc import abstractmethod
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from daskforest.api.registry import get_learner
from daskforest.cli.commands import evaluation, explanation, exporting, prediction, reporting, training, tuning
from daskforest.cli.options import (
    ExplainOptions,
    InputFormatOptions,
    LearnerOptions,
    PredictOptions,
    TableOptions,
    TargetOptions,
    TuneOptions,
)
from daskforest.cli.output import check_table_extension
from daskforest.cli.settings import build_file_options, parse_value
from daskforest.cli.training_config import is_libsvm_input, parse_settings, parse_task, parse_training_config
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.params import validate_parameter
from daskforest.engine.learner import Capabilities
from daskforest.export.formats import get_format_writer
from daskforest.jobs.schema import DataPaths, JobPath, JobSection
from daskforest.jobs.yaml_document import YamlValue
from daskforest.runtime.runner import Runner

StepMetrics = dict[str, Any] | None  # the scores or search summary, for the run record
OutputType = Literal["store", "model", "file"]


def _format_argument(value: YamlValue) -> str:
    """Return a parameter's value as it would be written after `--set NAME=`."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):  # a mapping of strings is class weights: the labels stay text
        weights = {label: weight for label, weight in value.items() if isinstance(weight, str)}
        if len(weights) == len(value):
            return json.dumps({label: float(weight) for label, weight in weights.items()})
    if isinstance(value, list):  # its mappings hold nested parameters, such as those of an expert
        return json.dumps([_parse_nested_parameters(item) if isinstance(item, dict) else item for item in value])
    return json.dumps(value)


def _parse_nested_parameters(parameters: dict[str, YamlValue]) -> dict[str, object]:
    return {name: parse_value(_format_argument(value)) for name, value in parameters.items()}


class JobStep(JobSection):
    """One step. The loader calls `check_options` and `check_input` on every step before the first one runs."""

    def check_options(self) -> None:
        """Raise ParameterError for whatever can be rejected without reading data."""
        if isinstance(self, InputFormatOptions):
            build_file_options(self.extract_options(InputFormatOptions))

    def check_input(self, path: str, content_type: str) -> None:
        """Raise ParameterError if the step cannot read `path`.

        `content_type` is the `OutputType` that `path` has, or will have once the earlier steps are done.
        """
        _require_table(path, content_type)

    @abstractmethod
    def get_inputs(self) -> list[str]:
        """Return the paths that the step reads. A change to any of them makes it run again."""

    def get_outputs(self) -> dict[str, OutputType]:
        """Return the type of each path that the step writes."""
        return {}

    @abstractmethod
    def run(self, runner: Runner) -> StepMetrics:
        """Run the step's command."""


def _require_table(path: str, content_type: str) -> None:
    if content_type != "file":
        raise ParameterError(f"{path} is a daskforest {content_type}, but this step reads tables")


class _TrainingTableStep(JobStep, TableOptions, InputFormatOptions):
    """A step that reads a training table."""

    model_config = ConfigDict(alias_generator=lambda name: "set" if name == "settings" else name)

    data: DataPaths

    @field_validator("settings", mode="before")
    @classmethod
    def _convert_settings(cls, settings: YamlValue) -> list[str]:
        """Convert a mapping to the arguments of --set."""
        if not isinstance(settings, dict):
            raise ValueError("expected a mapping, such as {min_samples_leaf: 5}")
        return [f"{name}={_format_argument(settings[name])}" for name in sorted(settings)]

    def check_input(self, path: str, content_type: str) -> None:
        _require_table(path, content_type)
        with suppress(DataError):  # the file does not exist until an earlier step writes it
            if not self.target and not is_libsvm_input([path]):
                raise ParameterError("name the column to predict with `target`")

    def get_inputs(self) -> list[str]:
        return self.data


class IngestStep(_TrainingTableStep):
    """Runs `daskforest ingest`."""

    store: JobPath
    keep_raw: bool = False

    def check_options(self) -> None:
        super().check_options()
        table_options = self.extract_options(TableOptions)
        parse_task(table_options)
        parse_settings(table_options)

    def get_outputs(self) -> dict[str, OutputType]:
        return {self.store: "store"}

    def run(self, runner: Runner) -> None:
        table_options = self.extract_options(TableOptions)
        format_options = self.extract_options(InputFormatOptions)
        training.run_ingest(self.data, self.store, table_options, format_options, runner, keep_raw=self.keep_raw)


class TrainStep(_TrainingTableStep, LearnerOptions):
    """Runs `daskforest train`."""

    model: JobPath
    oob: bool = False

    @property
    def needs_raw_values(self) -> bool:
        """Whether a store that this step trains on must hold raw numeric values."""
        config = parse_training_config(self.extract_options(TableOptions), self.extract_options(LearnerOptions))
        return get_learner(config.learner).needs_raw_values(config.values)

    def check_options(self) -> None:
        super().check_options()
        parse_training_config(self.extract_options(TableOptions), self.extract_options(LearnerOptions), self.oob)

    def check_input(self, path: str, content_type: str) -> None:
        if content_type != "store":
            super().check_input(path, content_type)
        elif self.drop or self.extract_options(InputFormatOptions) != InputFormatOptions():
            raise ParameterError("a store is already read and binned; set drop and input format options in ingest")

    def get_outputs(self) -> dict[str, OutputType]:
        return {self.model: "model"}

    def run(self, runner: Runner) -> StepMetrics:
        return training.run_train(
            self.data,
            self.model,
            self.extract_options(TableOptions),
            self.extract_options(LearnerOptions),
            self.extract_options(InputFormatOptions),
            runner,
            out_of_bag=self.oob,
        )


class TuneStep(_TrainingTableStep, LearnerOptions, TuneOptions):
    """Runs `daskforest tune`."""

    model: JobPath | None = None
    results: JobPath | None = None
    validation_data: Annotated[list[JobPath] | None, Field(min_length=1)] = None

    @field_validator("grid", mode="before")
    @classmethod
    def _convert_grid(cls, grid: YamlValue) -> list[str]:
        """Convert a mapping to the arguments of --grid."""
        if not isinstance(grid, dict):
            raise ValueError("expected a mapping, such as {max_depth: [8, 12, null]}")
        arguments = []
        for name in sorted(grid):
            axis = grid[name]
            values = axis if isinstance(axis, list) else [axis]
            arguments.append(f"{name}={json.dumps(list(map(_format_argument, values)))}")
        return arguments

    def check_options(self) -> None:
        super().check_options()
        tuning.parse_search_config(
            self.extract_options(TableOptions),
            self.extract_options(LearnerOptions),
            self.extract_options(TuneOptions),
            self.extract_options(InputFormatOptions),
            refit=True,
        )
        if self.results is not None:
            validate_parameter("results", self.results, self.results != self.model, "apart from the model")
            check_table_extension(self.results, "results")

    def check_input(self, path: str, content_type: str) -> None:
        if path not in self.data:  # validation data
            _require_table(path, content_type)
        elif content_type != "store":
            super().check_input(path, content_type)

    def get_inputs(self) -> list[str]:
        return [*self.data, *(self.validation_data or ())]

    def get_outputs(self) -> dict[str, OutputType]:
        outputs: dict[str, OutputType] = {}
        if self.model:
            outputs[self.model] = "model"
        if self.results:
            outputs[self.results] = "file"
        return outputs

    def run(self, runner: Runner) -> StepMetrics:
        return tuning.run_tune(
            self.data,
            self.model,
            self.results,
            self.extract_options(TableOptions),
            self.extract_options(LearnerOptions),
            self.extract_options(TuneOptions),
            self.extract_options(InputFormatOptions),
            runner,
        )


class SavedModelStep(JobStep):
    """A step that reads a saved model, and tables if the subclass has the key `data`."""

    model: JobPath

    def is_supported_by(self, capabilities: Capabilities) -> bool:
        """Return whether the step can use a model whose learner has these capabilities."""
        return True

    def check_input(self, path: str, content_type: str) -> None:
        if path != self.model:
            _require_table(path, content_type)
        elif content_type != "model":
            raise ParameterError(f"{path} is not a daskforest model, and no earlier step saves one there")

    def get_inputs(self) -> list[str]:
        return [self.model, *getattr(self, "data", ())]


class _FileOutputStep(SavedModelStep):
    """A step that reads a saved model and writes one file."""

    output: JobPath

    def get_outputs(self) -> dict[str, OutputType]:
        return {self.output: "file"}


class EvaluateStep(SavedModelStep, TargetOptions, InputFormatOptions):
    """Runs `daskforest evaluate`."""

    data: DataPaths
    trust: list[str] | None = None

    def run(self, runner: Runner) -> StepMetrics:
        target_options = self.extract_options(TargetOptions)
        format_options = self.extract_options(InputFormatOptions)
        return evaluation.run_evaluate(self.model, self.data, target_options, format_options, runner, self.trust)


class PredictStep(_FileOutputStep, PredictOptions, InputFormatOptions):
    """Runs `daskforest predict`."""

    data: DataPaths

    def check_options(self) -> None:
        super().check_options()
        prediction.parse_quantiles(self.quantiles)
        check_table_extension(self.output, "output")

    def run(self, runner: Runner) -> None:
        predict_options = self.extract_options(PredictOptions)
        format_options = self.extract_options(InputFormatOptions)
        prediction.run_predict(self.model, self.data, self.output, predict_options, format_options, runner)


class ExplainStep(_FileOutputStep, ExplainOptions, TargetOptions, InputFormatOptions):
    """Runs `daskforest explain`."""

    data: DataPaths
    exact: bool = False

    def is_supported_by(self, capabilities: Capabilities) -> bool:
        return capabilities.explain

    def check_options(self) -> None:
        super().check_options()
        explain_options = self.extract_options(ExplainOptions)
        explanation.check_explain_options(explain_options, self.extract_options(TargetOptions), self.output)

    def run(self, runner: Runner) -> None:
        explanation.run_explain(
            self.model,
            self.data,
            self.output,
            self.extract_options(ExplainOptions),
            self.extract_options(TargetOptions),
            self.extract_options(InputFormatOptions),
            runner,
            disable_escaping=self.exact,
        )


class ReportStep(_FileOutputStep, TargetOptions, InputFormatOptions):
    """Runs `daskforest report`."""

    data: list[JobPath] = Field(default_factory=list)

    def is_supported_by(self, capabilities: Capabilities) -> bool:
        return capabilities.explain

    def check_options(self) -> None:
        super().check_options()
        target_options = self.extract_options(TargetOptions)
        format_options = self.extract_options(InputFormatOptions)
        reporting.check_report_options(self.data, self.output, target_options, format_options)

    def run(self, runner: Runner) -> None:
        target_options = self.extract_options(TargetOptions)
        format_options = self.extract_options(InputFormatOptions)
        reporting.run_report(self.model, self.data, self.output, target_options, format_options, runner)


class ExportStep(_FileOutputStep):
    """Runs `daskforest export`."""

    format: str | None = None

    def is_supported_by(self, capabilities: Capabilities) -> bool:
        return capabilities.export

    def check_options(self) -> None:
        get_format_writer(self.output, self.format)

    def run(self, runner: Runner) -> None:
        exporting.run_export(self.model, self.output, self.format, runner)


STEP_TYPES: dict[str, type[JobStep]] = {
    "ingest": IngestStep,
    "train": TrainStep,
    "tune": TuneStep,
    "evaluate": EvaluateStep,
    "predict": PredictStep,
    "explain": ExplainStep,
    "report": ReportStep,
    "export": ExportStep,
}
