"""Explain why a pickle from daskforest 0.6.0 does not load.

Such a pickle names modules that no longer exist, so `pickle.load` fails on an import, before any daskforest code sees
the file. The import finder here provides no module: it only adds instructions to that error.
"""

import sys

# The first missing module in the pickle of a tree model, and of local experts.
_REMOVED_MODULES = ("daskforest.model.forest", "daskforest.experts")


class _MigrationHintFinder:
    def find_spec(self, name: str, _path: object, _target: object = None) -> None:
        if name in _REMOVED_MODULES:
            raise ModuleNotFoundError(
                f"No module named {name!r}. To use a pickle or joblib file that daskforest 0.6.0 wrote, convert it "
                "with `daskforest migrate OLD --pickle OUT`. For a single estimator, `daskforest migrate OLD --model "
                "OUT` instead saves a model for daskforest.load",
                name=name,
            )


def install_migration_hint() -> None:
    """Register the finder last, so that it sees only the imports that would fail anyway."""
    sys.meta_path.append(_MigrationHintFinder())
