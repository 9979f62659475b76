"""Find the pages of the manual and extract their fenced code blocks.

A block that cannot run in a test has the comment `<!-- not tested: REASON -->` on the line before its opening fence.
A block whose fence has `title="NAME"` is the content of the file NAME.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]

_CODE_BLOCK_PATTERN = re.compile(
    r"(?:<!-- not tested: (?P<skip_reason>[^\n]+) -->\n)?"
    r'^(?P<indent> *)```(?P<language>\w*)(?: title="(?P<file_name>[^"]+)")?\n'
    r"(?P<source>.*?)^(?P=indent)```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class CodeBlock:
    """One fenced block. `line_number` is that of the first line of `source` in the page, counted from 1."""

    page_path: Path
    line_number: int
    language: str
    source: str
    file_name: str | None
    skip_reason: str | None


def read_code_blocks(page_path: Path) -> list[CodeBlock]:
    """Return the fenced code blocks of a Markdown page, in order."""
    text = page_path.read_text("utf-8")
    return [
        CodeBlock(
            page_path=page_path,
            line_number=text.count("\n", 0, match.start("source")) + 1,
            language=match["language"],
            source=textwrap.dedent(match["source"]),
            file_name=match["file_name"],
            skip_reason=match["skip_reason"],
        )
        for match in _CODE_BLOCK_PATTERN.finditer(text)
    ]


def get_page_name(page_path: Path) -> str:
    """Return the page's path relative to the repository root, for use as a test ID."""
    return page_path.relative_to(REPOSITORY_ROOT).as_posix()
