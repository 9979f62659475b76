"""Errors that a user can fix. The command line prints them as one line, with no traceback."""


class DaskforestError(Exception):
    """Base of every error that daskforest raises on purpose."""


class ParameterError(DaskforestError, ValueError):
    """A parameter has a value that cannot be honoured."""


class DataError(DaskforestError, ValueError):
    """The input table cannot be read or used."""


class DataTypeError(DataError, TypeError):
    """A column mixes types. scikit-learn expects a TypeError for that."""


class StoreError(DaskforestError, ValueError):
    """A store or model on disk is missing, damaged, or of an unexpected type or version."""


class DamagedStoreError(StoreError):
    """A store or model exists, but its content is invalid."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class ResourceError(DaskforestError, RuntimeError):
    """The job does not fit the available memory, disk or cluster."""
