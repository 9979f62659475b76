"""Run the `python` and `sh` blocks of each page of the manual, in order, in a temporary directory.

The Python blocks of a page share one namespace. Each shell command must be a `daskforest` command, and runs in this
process. Every page starts with the files and variables of docs/example-data.md, except the tutorial, which creates
its own.
"""

import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import typer.main

from daskforest.cli.main import app
from tests.docs.pages import DOCS_DIRECTORY, PAGE_PATHS, CodeBlock, get_page_name, read_code_blocks

TUTORIAL_PATH = DOCS_DIRECTORY / "tutorial.md"
EXAMPLE_DATA_PATH = DOCS_DIRECTORY / "example-data.md"
EXECUTABLE_LANGUAGES = {"python", "sh"}
DATA_LANGUAGES = {"json", "text", "yaml"}


def is_executable(block: CodeBlock) -> bool:
    return block.language in EXECUTABLE_LANGUAGES and block.skip_reason is None


def get_first_python_block(page_path: Path) -> CodeBlock:
    return next(block for block in read_code_blocks(page_path) if block.language == "python")


def get_setup_blocks(page_path: Path) -> list[CodeBlock]:
    """Return the blocks of other pages that a reader has run before the examples of `page_path`."""
    if page_path == TUTORIAL_PATH:
        return []
    if page_path == EXAMPLE_DATA_PATH:
        return [get_first_python_block(TUTORIAL_PATH)]
    return [get_first_python_block(TUTORIAL_PATH), get_first_python_block(EXAMPLE_DATA_PATH)]


def compile_block(block: CodeBlock):
    """Compile a Python block so that a traceback gives the page and its line number."""
    padding = "\n" * (block.line_number - 1)
    return compile(padding + block.source, str(block.page_path), "exec")


def parse_commands(block: CodeBlock) -> list[list[str]]:
    """Return the argument list of each command in a shell block, without comments and line continuations."""
    lines = block.source.replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [command for command in commands if command]


def run_shell_block(block: CodeBlock, run) -> None:
    location = f"{get_page_name(block.page_path)}:{block.line_number}"
    for program, *arguments in parse_commands(block):
        assert program == "daskforest", f"{location}: cannot run {program!r}; add a 'not tested' marker"
        exit_status, _, stderr = run(*arguments)
        assert exit_status == 0, f"{location}: daskforest {shlex.join(arguments)} failed: {stderr}"


PAGES_WITH_EXAMPLES = [path for path in PAGE_PATHS if any(map(is_executable, read_code_blocks(path)))]


@pytest.mark.parametrize("page_path", PAGES_WITH_EXAMPLES, ids=get_page_name)
def test_examples_run(page_path, run, monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", plt.close)
    namespace = {"__name__": "__main__"}
    for block in get_setup_blocks(page_path) + read_code_blocks(page_path):
        if block.file_name is not None:
            Path(block.file_name).write_text(block.source, "utf-8")
        elif not is_executable(block):
            continue
        elif block.language == "python":
            exec(compile_block(block), namespace)
        else:
            run_shell_block(block, run)


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=get_page_name)
def test_every_block_has_a_known_language(page_path):
    """A block labelled `py` or `bash`, or one that the pattern does not match, would silently not run."""
    blocks = read_code_blocks(page_path)
    assert 2 * len(blocks) == page_path.read_text("utf-8").count("```")
    assert {block.language for block in blocks} <= EXECUTABLE_LANGUAGES | DATA_LANGUAGES


def assert_options_exist(arguments: list[str]) -> None:
    command_name, *remaining_arguments = arguments
    if command_name.startswith("--"):
        return
    command = typer.main.get_command(app).commands[command_name]
    known_options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
    used_options = {argument for argument in remaining_arguments if argument.startswith("--")}
    assert used_options <= known_options


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=get_page_name)
def test_skipped_blocks_have_valid_syntax_and_options(page_path):
    for block in read_code_blocks(page_path):
        if block.skip_reason is None:
            continue
        if block.language == "python":
            compile_block(block)
        elif block.language == "sh":
            for program, *arguments in parse_commands(block):
                if program == "daskforest":
                    assert_options_exist(arguments)
