"""The manual covers every public name and every command, and agrees with the README."""

import pkgutil
import re

import typer.main

import daskforest
from daskforest.cli.main import app
from tests.docs.pages import DOCS_DIRECTORY, REPOSITORY_ROOT


def test_api_reference_lists_each_public_name_once():
    documented_names = []
    for page_path in (DOCS_DIRECTORY / "api").glob("*.md"):
        documented_names += re.findall(r"^::: daskforest\.(\w+)$", page_path.read_text("utf-8"), re.MULTILINE)
    assert sorted(documented_names) == sorted(daskforest.__all__)


def test_no_submodule_shadows_a_public_name():
    """Importing such a submodule replaces the public object, and the API reference would document the submodule."""
    submodule_names = {module.name for module in pkgutil.iter_modules(daskforest.__path__)}
    assert submodule_names & set(daskforest.__all__) == set()


def test_command_line_page_lists_every_command():
    page_text = (DOCS_DIRECTORY / "command-line.md").read_text("utf-8")
    documented_commands = set(re.findall(r"^\| `([a-z]+)[ `]", page_text, re.MULTILINE))
    assert set(typer.main.get_command(app).commands) <= documented_commands


def test_readme_repeats_the_speed_table_of_the_performance_page():
    page_text = (DOCS_DIRECTORY / "performance.md").read_text("utf-8")
    first_table = re.search(r"(^\|.*\n)+", page_text, re.MULTILINE).group()
    assert first_table in (REPOSITORY_ROOT / "README.md").read_text("utf-8")
