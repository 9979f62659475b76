"""The Pydantic models of a job file, other than its steps.

A *section* is a mapping in the file. A section that inherits an option group of `cli.options` accepts each of its
fields as a key. The validation context is the directory of the job file, against which relative paths are resolved.
"""

import difflib
import glob
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Annotated, TypeVar, cast, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from daskforest.cli.options import ExecutionOptions
from daskforest.cli.settings import check_positive_integer
from daskforest.core.errors import DaskforestError, ParameterError
from daskforest.core.params import validate_parameter
from daskforest.core.paths import Location, format_location, resolve_location
from daskforest.jobs.yaml_document import KeyPath, YamlDocument
from daskforest.runtime.gpu import is_cuda_device
from daskforest.runtime.memory import parse_memory_size

OptionsT = TypeVar("OptionsT")
SectionT = TypeVar("SectionT", bound="JobSection")

# By the first word of a Pydantic error type, such as "int" for "int_parsing".
_EXPECTED_TYPE_NAMES = {
    "bool": "true or false",
    "dict": "a mapping",
    "float": "a number",
    "int": "an integer",
    "list": "a list",
    "model": "a mapping",
    "string": "text",
}
_MESSAGES_BY_ERROR_TYPE = {"missing": "this key is required", "too_short": "the list is empty"}
_UNKNOWN_KEY_ERROR_TYPE = "extra_forbidden"


def _resolve_job_path(text: str, info: ValidationInfo) -> str:
    """Return the absolute form of a path or URL in a job file."""
    is_valid = text.strip() not in ("", "-") and "\0" not in text
    validate_parameter("a path", text, is_valid, "a file, a directory or a URL")
    if "://" in text or text.startswith("~/") or Path(text).is_absolute():
        return format_location(resolve_location(text, follow_symlinks=False))
    job_directory = cast(Location, info.context)
    path = resolve_location(job_directory / text, follow_symlinks=False)
    is_data_glob = str(info.field_name).endswith("data") and glob.has_magic(text)
    if is_data_glob and glob.has_magic(str(job_directory)):
        # Characters such as "[" in the directory's name are not part of the pattern.
        return str(path) if path.exists() else f"{glob.escape(str(job_directory))}/{text}"
    return format_location(path)


JobPath = Annotated[str, AfterValidator(_resolve_job_path)]
DataPaths = Annotated[list[JobPath], Field(min_length=1)]


class JobSection(BaseModel):
    """The base of all sections. Unknown keys and null values are errors, and one string is accepted for a list."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: object, info: ValidationInfo) -> object:
        if value is None:
            raise ValueError("no value is given; omit the key, or quote null or ~ if it is text")
        annotation = cls.model_fields[str(info.field_name)].annotation
        is_list_field = any(get_origin(member) is list for member in (annotation, *get_args(annotation)))
        return [value] if is_list_field and isinstance(value, str) else value

    def extract_options(self, group_type: type[OptionsT]) -> OptionsT:
        """Return the keys that this section inherits from an option group, as an instance of that group."""
        names = [field.name for field in fields(group_type)]  # type: ignore[arg-type]
        return group_type(**{name: getattr(self, name) for name in names})


class RootSection(JobSection):
    """The top level of the file. The loader validates `where` and each step separately."""

    steps: Annotated[list[dict[str, object]], Field(min_length=1)]
    where: dict[str, object] = Field(default_factory=dict)
    record: JobPath | None = None


class ExecutionSection(JobSection, ExecutionOptions):
    """The value of the key `where`."""

    work_dir: JobPath | None = None

    def check_options(self) -> None:
        """Raise ParameterError for an invalid value, even if the command line overrides it."""
        parse_memory_size("memory", self.memory)
        is_cuda_device(self.device or "cpu")
        check_positive_integer("threads", self.threads)
        check_positive_integer("workers", self.workers)
        if self.workers and self.scheduler:
            raise ParameterError("set workers or scheduler, not both")


def parse_section(section_type: type[SectionT], values: object, document: YamlDocument, key_path: KeyPath) -> SectionT:
    """Validate the `values` at `key_path`. Raise ParameterError for one invalid key, with its line number."""
    try:
        return section_type.model_validate(values, context=document.path.parent)
    except ValidationError as error:
        # A misspelled key is reported as unknown and also as missing. The first is more helpful.
        details = min(error.errors(), key=lambda details: details["type"] != _UNKNOWN_KEY_ERROR_TYPE)
    except DaskforestError as error:
        raise document.create_error(key_path, str(error)) from error

    expected_type_name = _EXPECTED_TYPE_NAMES.get(details["type"].partition("_")[0])
    if details["type"] == _UNKNOWN_KEY_ERROR_TYPE:
        known_keys = [field.alias or name for name, field in section_type.model_fields.items()]
        message = f"unknown key; {suggest_key(str(details['loc'][-1]), known_keys)}"
    elif expected_type_name is not None:
        message = f"expected {expected_type_name}"
    else:
        message = _MESSAGES_BY_ERROR_TYPE.get(details["type"], details["msg"]).removeprefix("Value error, ")
    raise document.create_error((*key_path, *details["loc"]), message)


def suggest_key(unknown_key: str, known_keys: Collection[str]) -> str:
    """Return a hint that names the closest known key, or all of them if none is close."""
    matches = difflib.get_close_matches(unknown_key, known_keys, n=1)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(sorted(known_keys))}"
