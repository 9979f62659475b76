"""The text of `--help`.

Typer's formatter labels flags and arguments with their Python types, and wraps examples so that they cannot be copied.
`DocumentedCommand` and `DocumentedGroup` replace it. They read a command's `epilog` as example command lines, and an
option's `rich_help_panel` as the title of its section.
"""

import shutil
import textwrap

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

PROGRAM_NAME = "daskforest"

_INDENT = "  "
_MIN_LINE_WIDTH = 60
_MAX_LINE_WIDTH = 120
_DEFAULT_SECTION = "Options"

HelpRows = dict[str, str]  # the description of each argument, option or command, by its syntax
HelpSections = dict[str, HelpRows]  # by title


class DocumentedCommand(TyperCommand):
    """A command whose help page is written by this module."""

    def get_help(self, ctx: object) -> str:
        arguments = [_format_syntax(parameter) for parameter in self.params if isinstance(parameter, TyperArgument)]
        usage = " ".join([PROGRAM_NAME, str(self.name), *arguments, "[OPTIONS]"])
        return _format_page(self, usage, _group_parameters(self))


class DocumentedGroup(TyperGroup):
    """The program itself. Its help page lists the commands."""

    def get_help(self, ctx: object) -> str:
        summaries = {name: (command.help or "").partition("\n")[0] for name, command in self.commands.items()}
        sections = {"Commands": summaries} | _group_parameters(self)
        return _format_page(self, f"{PROGRAM_NAME} COMMAND [OPTIONS]", sections)


def _group_parameters(command: TyperCommand | TyperGroup) -> HelpSections:
    sections: HelpSections = {"Arguments": {}, _DEFAULT_SECTION: {}}
    for parameter in command.params:
        if isinstance(parameter, TyperArgument):
            sections["Arguments"][_format_syntax(parameter)] = parameter.help or ""
        elif isinstance(parameter, TyperOption):
            rows = sections.setdefault(parameter.rich_help_panel or _DEFAULT_SECTION, {})
            rows[_format_syntax(parameter)] = _describe_option(parameter)
    sections[_DEFAULT_SECTION]["--help"] = "Show this help."
    return sections


def _format_syntax(parameter: TyperArgument | TyperOption) -> str:
    """Return text such as "DATA...", "--target COL" or "--header, --no-header"."""
    if isinstance(parameter, TyperArgument):
        return parameter.metavar or str(parameter.name).upper()
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return f"{names} {parameter.metavar}" if parameter.metavar else names


def _describe_option(option: TyperOption) -> str:
    if option.required:
        return f"{option.help} Required."
    if type(option.default) in (int, float, str):  # a flag's default, a bool, is not worth stating
        return f"{option.help} Default: {option.default}."
    return option.help or ""


def _format_page(command: TyperCommand | TyperGroup, usage: str, sections: HelpSections) -> str:
    """Return the help page. The examples come last, where they stay on the screen, and are never wrapped."""
    line_width = min(max(shutil.get_terminal_size().columns, _MIN_LINE_WIDTH), _MAX_LINE_WIDTH)
    paragraphs = [f"Usage: {usage}", textwrap.fill(command.help or "", line_width)]
    for title, rows in sections.items():
        if rows:
            paragraphs.append(f"{title}:\n{_format_rows(rows, line_width)}")
    if command.epilog:
        paragraphs.append(f"Examples:\n{textwrap.indent(command.epilog, _INDENT)}")
    return "\n\n".join(paragraphs)


def _format_rows(rows: HelpRows, line_width: int) -> str:
    syntax_width = max(map(len, rows))
    lines = []
    for syntax, description in rows.items():
        prefix = _INDENT + syntax.ljust(syntax_width) + _INDENT
        wrapper = textwrap.TextWrapper(line_width, prefix, " " * len(prefix), break_on_hyphens=False)
        lines += wrapper.wrap(description) or [prefix]
    return "\n".join(lines)
