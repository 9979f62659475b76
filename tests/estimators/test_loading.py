"""How `load` finds the estimator class of a model."""

import subprocess
import sys

import pytest

import daskforest
from daskforest.estimators import loading
from daskforest.learners import BUILTIN_LEARNERS


def test_every_builtin_learner_has_an_estimator_class():
    assert loading._ESTIMATOR_PREFIXES.keys() == BUILTIN_LEARNERS.keys()
    for learner_name, prefix in loading._ESTIMATOR_PREFIXES.items():
        assert getattr(daskforest, f"{prefix.partition(':')[2]}Classifier")._learner == learner_name


@pytest.mark.slow
def test_load_imports_only_the_learner_and_the_estimator_of_the_model(tmp_path):
    daskforest.DecisionTreeRegressor().fit([[0], [1]], [0, 1]).save(tmp_path)
    script = "import sys, daskforest; daskforest.load(sys.argv[1]); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split())
    assert {"daskforest.learners.forest", "daskforest.estimators.trees"} <= modules
    assert not modules & {f"daskforest.learners.{name}" for name in ("boosting", "evolution", "experts")}
    assert not modules & {f"daskforest.estimators.{name}" for name in ("boosting", "evolved", "experts", "forests")}
