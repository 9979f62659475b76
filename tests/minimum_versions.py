"""Print pip requirements that pin each dependency of the product to the minimum version in pyproject.toml."""

import re
import sys
import tomllib
from pathlib import Path

# The cuda extra already allows only one minor version.
UNPINNED_EXTRAS = ("cuda", "dev", "docs", "test", "test-base")

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [extra for name, extra in project["optional-dependencies"].items() if name not in UNPINNED_EXTRAS]
    for requirements in (project["dependencies"], *extras):
        for requirement in requirements:
            match = re.match(r"([\w-]+)>=([\d.]+)", requirement)
            if match is None:
                sys.exit(f"the requirement {requirement!r} declares no minimum version")
            sys.stdout.write(f"{match[1]}=={match[2]}\n")
