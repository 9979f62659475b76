"""Finding a learner by its name."""

from pkgutil import resolve_name

from daskforest.core.errors import ParameterError
from daskforest.core.params import is_one_of, validate_parameter
from daskforest.engine.learner import AnyLearner
from daskforest.learners import BUILTIN_LEARNERS

# A built-in learner is listed by "module:attribute", and imported on first use.
_learners: dict[str, AnyLearner | str] = dict(BUILTIN_LEARNERS)


def register_learner(learner: AnyLearner) -> None:
    """Make `learner` available by its name in this process: to train, to load, and as --learner."""
    if learner.name in _learners:
        raise ParameterError(f"a learner named {learner.name!r} is already registered")
    _learners[learner.name] = learner


def list_learner_names() -> list[str]:
    return list(_learners)


def get_learner(name: str) -> AnyLearner:
    validate_parameter("learner", name, is_one_of(name, _learners), " or ".join(_learners))
    learner = _learners[name]
    if isinstance(learner, str):
        learner = _learners[name] = resolve_name(learner)
    assert not isinstance(learner, str)
    return learner
