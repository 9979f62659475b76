"""The HTML report on a tree ensemble, its summary for notebooks, and the rules of a single tree.

`page.write_report` fills the Jinja templates in templates/ with the results of `analysis`, `charts`, `tree_preview`,
`rules` and `summary`. Only `page` and `charts` import Matplotlib, which is optional.
"""

from collections.abc import Callable

from daskforest.core.extras import import_extra
from daskforest.core.paths import LocationLike
from daskforest.store.destinations import check_extension


def check_report_extension(path: LocationLike, option: str) -> None:
    """Raise ParameterError, which names `option`, if the file name implies a format other than HTML."""
    check_extension(path, (".html", ".htm"), ".html", option)


def import_report_writer() -> Callable[..., None]:
    """Return `page.write_report`. Raise ParameterError if the extra `report` is not installed."""
    return import_extra("daskforest.report.page", "report", "a report").write_report
