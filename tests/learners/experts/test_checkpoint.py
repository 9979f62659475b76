"""A failed expert is retried, and a repeated run fits only the experts that are not validly cached."""

import importlib
from dataclasses import dataclass, field

import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from daskforest import DataError, ParameterError, load
from daskforest.learners.experts import trainer
from tests.learners.experts.regional_table import CROSS_VALIDATED_PARAMS, X, Y, assert_same_experts, create_regressor


@dataclass
class ExpertFitSpy:
    fitted_indices: list[int] = field(default_factory=list)
    pending_errors: dict[int, list[BaseException]] = field(default_factory=dict)  # one is raised in each attempt


@pytest.fixture
def fit_spy(monkeypatch):
    """Record the indices of the experts that are fitted, and inject errors."""
    spy = ExpertFitSpy()
    fit_expert = trainer.fit_expert

    def fit_and_record(config, expert_index, rows):
        if spy.pending_errors.get(expert_index):
            raise spy.pending_errors[expert_index].pop()
        spy.fitted_indices.append(expert_index)
        return fit_expert(config, expert_index, rows)

    monkeypatch.setattr(trainer, "fit_expert", fit_and_record)
    return spy


def test_only_the_expert_that_fails_once_is_retried(fit_spy):
    expected = create_regressor(**CROSS_VALIDATED_PARAMS, n_jobs=1).fit(X, Y)
    fit_spy.fitted_indices.clear()
    fit_spy.pending_errors[2] = [OSError("a transient error")]
    assert_same_experts(expected, create_regressor(**CROSS_VALIDATED_PARAMS).fit(X, Y))
    assert sorted(fit_spy.fitted_indices) == [0, 1, 2, 3]


@pytest.mark.parametrize("candidate", ["tree", Ridge()], ids=str)
def test_an_error_names_its_region_and_only_that_is_fitted_again(candidate, fit_spy, tmp_path):
    model_path = tmp_path / "model"

    def fit_and_save():
        return create_regressor(candidate, region_rows=300, random_state=None).fit(X, Y, save_to=model_path)

    fit_spy.pending_errors[2] = [ValueError("a persistent\nerror")] * 2
    with pytest.raises(DataError, match=r"^region 2 \(\d+ rows\) failed 2 times: ValueError: a persistent error$"):
        fit_and_save()
    assert not model_path.exists()

    fit_spy.fitted_indices.clear()
    resumed_model = fit_and_save()
    assert fit_spy.fitted_indices == [2]
    assert list(tmp_path.iterdir()) == [model_path]
    expected = create_regressor(candidate, region_rows=300, random_state=load(model_path).random_state).fit(X, Y)
    assert_same_experts(expected, resumed_model)


def test_experts_are_fitted_again_after_their_code_has_changed(fit_spy, tmp_path, monkeypatch):
    def fit_and_save(transform):
        pipeline = make_pipeline(FunctionTransformer(transform), Ridge())
        create_regressor(pipeline, region_rows=300).fit(X, Y, save_to=tmp_path / "model")

    module_path = tmp_path / "user_features.py"
    module_path.write_text("def transform(x): return abs(x)")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("user_features")
    fit_spy.pending_errors[2] = [ValueError()] * 2
    with pytest.raises(DataError, match="region 2"):
        fit_and_save(module.transform)

    fit_spy.fitted_indices.clear()
    module_path.write_text("def transform(x): return x * x * x")
    fit_and_save(importlib.reload(module).transform)
    assert sorted(fit_spy.fitted_indices) == [0, 1, 2, 3]
    with pytest.raises(ParameterError, match="lambda"):
        fit_and_save(lambda x: x)


@pytest.mark.parametrize("change", ["none", "target", "damage"])
def test_an_interrupted_run_resumes_but_never_from_stale_or_damaged_experts(change, fit_spy, tmp_path):
    def fit_and_save(y):
        return create_regressor(n_jobs=1, work_dir=tmp_path / "work").fit(X, y, save_to=tmp_path / "model")

    fit_spy.pending_errors[6] = [KeyboardInterrupt()]
    with pytest.raises(KeyboardInterrupt):
        fit_and_save(Y)
    y = Y.copy()
    if change == "target":
        y[7] += 1e-9
    if change == "damage":
        for chunk_path in tmp_path.glob("work/**/expert_coefficients/c/0"):
            chunk_path.write_bytes(chunk_path.read_bytes()[:-1])

    fit_spy.fitted_indices.clear()
    resumed_model = fit_and_save(y)
    has_fitted_all_experts = len(fit_spy.fitted_indices) == len(resumed_model.forest_.experts)
    assert has_fitted_all_experts == (change == "damage")
    assert_same_experts(create_regressor().fit(X, y), resumed_model)
