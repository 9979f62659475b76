"""The help page of the program and of every command."""

import re
import shlex

import pytest
import typer.main

from daskforest.cli.main import app
from daskforest.learners import BUILTIN_LEARNERS

COMMANDS = typer.main.get_command(app).commands
PYTHON_TYPE_PATTERN = r"<[^>]*>|\b(bool|str|int|float|BOOLEAN|INTEGER|FLOAT)\b|list\[|\| None"

for_every_page = pytest.mark.parametrize("command", ["", *COMMANDS])


@pytest.fixture
def read_help(run, monkeypatch):
    """Return a command's help page, on a terminal that is narrower than most examples."""
    monkeypatch.setenv("COLUMNS", "60")

    def read_help(command):
        status, output, log = run(*command.split(), "--help")
        assert (status, log) == (0, "")
        return output

    return read_help


@for_every_page
def test_help_shows_no_python_type(command, read_help):
    assert re.search(PYTHON_TYPE_PATTERN, read_help(command)) is None


@for_every_page
def test_help_ends_with_one_or_two_valid_examples(command, read_help):
    examples = read_help(command).partition("\nExamples:\n")[2].splitlines()
    assert len(examples) in (1, 2)
    for example in examples:
        program_name, command_name, *arguments = shlex.split(example)
        assert (program_name, command_name) == ("daskforest", command or command_name)
        COMMANDS[command_name].make_context(command_name, arguments)  # raises for an unknown or missing option


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_parameter(command, read_help):
    help_text = read_help(command)
    for parameter in COMMANDS[command].params:
        assert parameter.help
        assert parameter.metavar or parameter.is_flag
        for name in [*parameter.opts, *parameter.secondary_opts]:
            assert (name if name.startswith("--") else parameter.metavar) in help_text


def test_program_without_arguments_lists_every_command(run, read_help):
    assert run() == (0, read_help(""), "")
    assert set(COMMANDS) <= set(re.findall(r"^  (\w+)  ", read_help(""), re.MULTILINE))


def test_train_help_lists_the_builtin_learners(read_help):
    assert ", ".join(BUILTIN_LEARNERS) in " ".join(read_help("train").split())
